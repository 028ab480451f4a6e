// cuDNN's backend API, as far as cudnn-frontend uses it for attention. There is one engine, which runs any graph that
// operation_graph.h can, so this shows that a graph computes the right thing, and not that cuDNN has a kernel for it.
#pragma once
#include "operation_graph.h"
#include "planted.h"

// The frontend chooses its graphs by this version, whatever that of the headers. Until 9.15 it adds a padding mask,
// and from 9.21 it uses operations that hide the mathematics.
size_t cudnnGetVersion(void) { return 91900; }

const char *cudnnGetErrorString(cudnnStatus_t status) {
    return status == CUDNN_STATUS_SUCCESS ? "CUDNN_STATUS_SUCCESS" : "CUDNN_STATUS_NOT_INITIALIZED";
}

// ---------------------------------------------------------------------------------------------------------------------
// Handles

struct cudnnContext {
    cudaStream_t stream;
    int device;
};

static cudnnHandle_t cudnn_handle_of(cudnnHandle_t handle, const char *function) {
    enter(function);
    if (!handle) stop("%s: the handle was never created", function);
    if (handle->device != card.current)
        stop("%s: the handle is of device %d, and the current one is %d", function, handle->device, card.current);
    return handle;
}

cudnnStatus_t cudnnCreate(cudnnHandle_t *handle) {
    enter(__func__);
    if (!card.count) return CUDNN_STATUS_NOT_INITIALIZED;
    *handle = allocate(1, sizeof(struct cudnnContext));
    (*handle)->device = card.current;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t streamId) {
    cudnn_handle_of(handle, __func__)->stream = streamId;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t *streamId) {
    *streamId = cudnn_handle_of(handle, __func__)->stream;
    return CUDNN_STATUS_SUCCESS;
}

// ---------------------------------------------------------------------------------------------------------------------
// Descriptors

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t descriptorType,
                                           cudnnBackendDescriptor_t *descriptor) {
    *descriptor = new_descriptor(descriptorType);
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
    if (descriptor) release_descriptor(descriptor);
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t attributeName,
                                       cudnnBackendAttributeType_t attributeType, int64_t elementCount,
                                       const void *arrayOfElements) {
    if (((Descriptor *)descriptor)->finalized) stop("%s: the descriptor is already finalized", __func__);
    set_attribute(descriptor, (Attribute){.name = attributeName,
                                          .type = attributeType,
                                          .count = (size_t)elementCount,
                                          .elements = (void *)arrayOfElements});
    return CUDNN_STATUS_SUCCESS;
}

// A descriptor is read into one that the caller has created. Our engine has no notes and no knobs.
cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t attributeName,
                                       cudnnBackendAttributeType_t attributeType, int64_t requestedElementCount,
                                       int64_t *elementCount, void *arrayOfElements) {
    bool empty = attributeName == CUDNN_ATTR_ENGINE_NUMERICAL_NOTE || attributeName == CUDNN_ATTR_ENGINE_KNOB_INFO ||
                 attributeName == CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE || attributeName == CUDNN_ATTR_ENGINECFG_KNOB_CHOICES;
    const Attribute *a = empty ? &(Attribute){.type = attributeType} : attribute_of(descriptor, attributeName);
    if (a->type != attributeType) stop("%s: attribute %d is not of type %d", __func__, attributeName, attributeType);
    if (elementCount) *elementCount = (int64_t)a->count;
    size_t count = arrayOfElements ? min_size(a->count, (size_t)requestedElementCount) : 0;
    if (count && a->type != CUDNN_TYPE_BACKEND_DESCRIPTOR)
        memcpy(arrayOfElements, a->elements, count * element_size(a->type));
    for (size_t i = 0; i < count && a->type == CUDNN_TYPE_BACKEND_DESCRIPTOR; i++) {
        Descriptor *from = ((Descriptor **)a->elements)[i], *to = ((Descriptor **)arrayOfElements)[i];
        for (size_t j = 0; j < from->count; j++) set_attribute(to, from->attributes[j]);
        to->finalized = from->finalized;
    }
    return CUDNN_STATUS_SUCCESS;
}

static void answer_heuristics(Descriptor *heuristics) {
    Descriptor *operations = part_of(heuristics, CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH);
    Descriptor *engine = new_descriptor(CUDNN_BACKEND_ENGINE_DESCRIPTOR);
    Descriptor *config = new_descriptor(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
    OperationGraph *g = read_graph(operations);
    set_part(engine, CUDNN_ATTR_ENGINE_OPERATION_GRAPH, operations);
    set_integer(engine, CUDNN_ATTR_ENGINE_GLOBAL_INDEX, 0);
    set_part(config, CUDNN_ATTR_ENGINECFG_ENGINE, engine);
    set_integer(config, CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE, (int64_t)g->workspace_size);
    set_attribute(config, (Attribute){.name = CUDNN_ATTR_ENGINECFG_SHARED_MEMORY_USED,
                                      .type = CUDNN_TYPE_INT32,
                                      .count = 1,
                                      .elements = &(int32_t){DEFAULT_SHARED}});
    set_part(heuristics, CUDNN_ATTR_ENGINEHEUR_RESULTS, config);
    release_descriptor(engine);
    release_descriptor(config);
    free(g);
}

// This adds the attributes that are cuDNN's answers.
cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t descriptor) {
    Descriptor *d = descriptor;
    if (d->type == CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR) answer_heuristics(d);
    if (d->type == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) {
        const Descriptor *config = part_of(d, CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG);
        set_integer(d, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE,
                    integer_of(config, CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE));
    }
    d->finalized = true;
    return CUDNN_STATUS_SUCCESS;
}

// ---------------------------------------------------------------------------------------------------------------------
// Execution

// Gives a tensor what the variant pack has under its id: an address on the device, or that of a value on the host.
static void bind_tensor(GraphTensor *t, const Descriptor *variant_pack) {
    Text what = text("cuDNN, tensor %lld", (long long)t->uid);
    const Attribute *uids = attribute_of(variant_pack, CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
    const Attribute *pointers = attribute_of(variant_pack, CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS);
    const void *pointer = NULL;
    for (size_t i = 0; i < min_size(uids->count, pointers->count); i++)
        if (((int64_t *)uids->elements)[i] == t->uid) pointer = ((void **)pointers->elements)[i];
    if (!pointer) stop("%s: the variant pack has no address for it", what.s);
    if (t->by_value) {
        if (t->type != CUDNN_DATA_FLOAT || volume_of(t) != 1)
            stop("%s: only one float is implemented by value", what.s);
        t->scalar = *(const float *)pointer;
        return;
    }
    size_t size = stored_type(t).bits / 8;
    t->bytes = checked_bytes(what.s, pointer, span_of(t) * size, t->alignment, card.current);
    // The kernels move the rows of bf16 tensors in vectors.
    for (int i = 0; i < RANK && t->type == CUDNN_DATA_BFLOAT16; i++)
        if (t->dims[i] > 1 && t->strides[i] != 1 && t->strides[i] * size % t->alignment)
            stop("%s: a stride of %zu elements is not aligned to %zu bytes", what.s, t->strides[i], t->alignment);
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t executionPlan,
                                  cudnnBackendDescriptor_t variantPack) {
    HOLD_CARD();
    Stream *s = stream_of(cudnn_handle_of(handle, __func__)->stream, __func__);
    const Descriptor *plan = executionPlan, *variant_pack = variantPack;
    if (!plan->finalized || !variant_pack->finalized) stop("%s: a descriptor is not finalized", __func__);
    const Descriptor *config = part_of(plan, CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG);
    const Descriptor *engine = part_of(config, CUDNN_ATTR_ENGINECFG_ENGINE);
    OperationGraph *g = read_graph(part_of(engine, CUDNN_ATTR_ENGINE_OPERATION_GRAPH));
    for (size_t i = 0; i < g->tensor_count; i++)
        if (!g->tensors[i].is_virtual) bind_tensor(&g->tensors[i], variant_pack);
    // The frontend puts fp32 tensors of its own before this part of the workspace, and does not pad them.
    void *workspace = *(void **)attribute_of(variant_pack, CUDNN_ATTR_VARIANT_PACK_WORKSPACE)->elements;
    g->workspace = checked_bytes("cuDNN, the workspace", workspace, g->workspace_size, sizeof(float), card.current);
    if (passes_planting(s, "cuDNN")) enqueue(s, "cuDNN", run_operation_graph, g);
    return CUDNN_STATUS_SUCCESS;
}

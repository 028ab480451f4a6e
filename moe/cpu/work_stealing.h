// Shares out tasks of uneven cost among the threads, by work stealing (Blumofe and Leiserson 1999).
//
// Each thread starts with the part of the tasks that OpenMP's schedule(static) would give it. So it works on the same
// tokens as in the loops before and after, and finds them in its own cache. Under schedule(dynamic) they would often be
// in another core's. A thread that runs out steals the last half of what is left to the thread that has most.
#pragma once
#include "moe/base/base.h"
#include "moe/base/threads.h"

typedef struct {
    size_t from, to;
} TaskRange;

enum { MOST_TASK_QUEUES = 256 }; // any further threads share them

typedef struct {
    size_t count;
    TaskRange left[MOST_TASK_QUEUES];
} TaskQueues;

static size_t task_count(TaskRange range) { return range.to - range.from; }

static TaskQueues deal_tasks(size_t tasks, size_t threads) {
    TaskQueues queues = {.count = min_size(threads, MOST_TASK_QUEUES)};
    for (size_t i = 0; i < queues.count; i++)
        queues.left[i] = (TaskRange){.from = tasks * i / queues.count, .to = tasks * (i + 1) / queues.count};
    return queues;
}

static TaskRange steal_tasks(TaskQueues *queues) {
    TaskRange *longest = queues->left;
    for (size_t i = 1; i < queues->count; i++)
        if (task_count(queues->left[i]) > task_count(*longest)) longest = &queues->left[i];
    TaskRange stolen = {.from = longest->from + task_count(*longest) / 2, .to = longest->to};
    longest->to = stolen.from;
    return stolen;
}

// Takes this fraction of a thread's queue, rounded up. The rest can still be stolen. Returns false when no task is
// left.
static bool take_tasks(TaskRange *taken, TaskQueues *queues, size_t thread, double fraction) {
#pragma omp critical
    {
        TaskRange *own = &queues->left[thread % queues->count];
        if (!task_count(*own)) *own = steal_tasks(queues);
        taken->from = own->from;
        own->from += (size_t)ceil(fraction * (double)task_count(*own));
        taken->to = own->from;
    }
    return task_count(*taken) > 0;
}

// A loop over the tasks that this thread takes, for use in a parallel region. It takes them a quarter at a time.
#define FOR_OWN_TASKS(task, queues)                                          \
    for (TaskRange taken; take_tasks(&taken, queues, thread_index(), 0.25);) \
        for (size_t task = taken.from; (task) < taken.to; (task)++)

// JSON: a strict parser that builds a tree, functions to look into the tree, and a writer.
#pragma once
#include "moe/base/files.h"
#include "moe/base/utf8.h"
#include <ctype.h>

typedef enum { JSON_NULL, JSON_BOOL, JSON_NUMBER, JSON_STRING, JSON_ARRAY, JSON_OBJECT } JsonType;

typedef struct Json {
    JsonType type;
    char *key;          // NULL unless this value is a member of an object
    char *string;       // a string's content, or the source text of a number, bool or null
    size_t size;        // the bytes of a string, which may contain NULs
    double number;      // a number's value, or 0 or 1 for a bool
    struct Json *first; // the first element of an array or object
    struct Json *next;  // the next element of the array or object that this value is in
} Json;

// These bound the stack and the memory that a file can use. A value takes about 100 bytes.
enum { JSON_MAX_DEPTH = 64, JSON_MAX_VALUES = 4000000 };

static void json_free(Json *j) {
    while (j) {
        Json *next = j->next;
        json_free(j->first);
        free(j->key);
        free(j->string);
        free(j);
        j = next;
    }
}

// ---------------------------------------------------------------------------------------------------------------------
// Parsing, by recursive descent. The source ends in a NUL, which no rule accepts, so nothing reads past its end.

typedef struct {
    const char *at;    // the next byte to read
    const char *error; // NULL until the first error, which stops the parser
    bool allow_nan;    // read NaN and Infinity, which Python's json module writes, as null
} JsonParser;

static void json_skip_space(JsonParser *p) { p->at += strspn(p->at, " \t\r\n"); }

// Skips white space, and then consumes `token` if it comes next.
static bool json_accept(JsonParser *p, const char *token) {
    json_skip_space(p);
    if (!starts_with(p->at, token)) return false;
    p->at += strlen(token);
    return true;
}

static void json_expect(JsonParser *p, const char *token, const char *error) {
    if (!p->error && !json_accept(p, token)) p->error = error;
}

// Returns the value of the escape \uXXXX at s, or -1 if there is none.
static long json_hex_escape(const char *s) {
    if (!starts_with(s, "\\u")) return -1;
    char digits[5] = "";
    for (size_t i = 0; i < 4; i++) {
        if (!isxdigit((unsigned char)s[2 + i])) return -1;
        digits[i] = s[2 + i];
    }
    return strtol(digits, NULL, 16);
}

// Consumes a valid \uXXXX and returns its code point. One above U+FFFF is written as two escapes, a high and then a low
// surrogate. A surrogate without its partner becomes the replacement character.
static uint32_t json_parse_code_point(JsonParser *p) {
    enum { HIGH = 0xD800, LOW = 0xDC00, END = 0xE000 };
    long first = json_hex_escape(p->at);
    p->at += 6;
    if (first < HIGH || first >= END) return (uint32_t)first;
    long second = json_hex_escape(p->at);
    if (first >= LOW || second < LOW || second >= END) return REPLACEMENT_CHARACTER;
    p->at += 6;
    return (uint32_t)(0x10000 + ((first - HIGH) << 10) + (second - LOW));
}

// Parses a string whose opening quote has been consumed.
static char *json_parse_string(JsonParser *p, size_t *size) {
    static const char escapes[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    size_t span = 0; // its bytes in the source, which unescaping can only make fewer
    while (p->at[span] && p->at[span] != '"') span += p->at[span] == '\\' && p->at[span + 1] ? 2 : 1;
    char *string = allocate(span + 1, 1), *out = string;
    while (!p->error && *p->at != '"') {
        const char *escape = *p->at == '\\' && p->at[1] ? strchr(escapes, p->at[1]) : NULL;
        if ((unsigned char)*p->at < ' ') {
            p->error = "a string is not closed, or holds a control character";
        } else if (*p->at != '\\') {
            *out++ = *p->at++;
        } else if (escape) {
            *out++ = meanings[escape - escapes];
            p->at += 2;
        } else if (json_hex_escape(p->at) >= 0) {
            out += utf8_encode(out, json_parse_code_point(p));
        } else {
            p->error = "an unknown escape";
        }
    }
    if (!p->error) p->at++;
    *size = (size_t)(out - string);
    return string;
}

static bool json_skip_digits(JsonParser *p) {
    size_t count = strspn(p->at, "0123456789");
    p->at += count;
    return count > 0;
}

// Checks JSON's grammar for numbers. strtod accepts more, such as hexadecimal, and json_write copies a number's source
// text, which must therefore be valid.
static bool json_skip_number(JsonParser *p) {
    if (*p->at == '-') p->at++;
    if (*p->at == '0') p->at++;
    else if (!json_skip_digits(p)) return false;
    if (*p->at == '.') {
        p->at++;
        if (!json_skip_digits(p)) return false;
    }
    if (*p->at != 'e' && *p->at != 'E') return true;
    p->at++;
    if (*p->at == '+' || *p->at == '-') p->at++;
    return json_skip_digits(p);
}

static bool json_accept_null(JsonParser *p) {
    if (json_accept(p, "null")) return true;
    return p->allow_nan && (json_accept(p, "NaN") || json_accept(p, "Infinity") || json_accept(p, "-Infinity"));
}

static void json_parse_scalar(JsonParser *p, Json *j) {
    const char *start = p->at;
    if (json_accept(p, "true") || json_accept(p, "false")) {
        j->type = JSON_BOOL;
        j->number = *start == 't';
    } else if (json_accept_null(p)) {
        j->type = JSON_NULL;
    } else {
        j->type = JSON_NUMBER;
        j->number = strtod(start, NULL);
        if (!json_skip_number(p)) p->error = "a value is missing or misspelled";
    }
    size_t length = (size_t)(p->at - start);
    j->string = check_allocated(strndup(start, length), length + 1);
}

// After an error, this returns the tree as far as it got.
static Json *json_parse_value(JsonParser *p, size_t depth) {
    Json *j = allocate(1, sizeof *j);
    if (depth > JSON_MAX_DEPTH) p->error = "it is nested over 64 deep";
    else if (json_accept(p, "\"")) j->type = JSON_STRING;
    else if (json_accept(p, "[")) j->type = JSON_ARRAY;
    else if (json_accept(p, "{")) j->type = JSON_OBJECT;
    else json_parse_scalar(p, j);
    if (j->type == JSON_STRING) j->string = json_parse_string(p, &j->size);
    if (j->type != JSON_ARRAY && j->type != JSON_OBJECT) return j;

    const char *close = j->type == JSON_ARRAY ? "]" : "}";
    for (Json **tail = &j->first; !p->error && !json_accept(p, close); tail = &(*tail)->next) {
        char *key = NULL;
        if (j->first) json_expect(p, ",", "a comma or closing bracket is missing");
        if (j->type == JSON_OBJECT) {
            size_t key_size;
            json_expect(p, "\"", "a key in double quotes is missing");
            if (!p->error) key = json_parse_string(p, &key_size);
            json_expect(p, ":", "a colon is missing");
        }
        if (p->error) {
            free(key);
            break;
        }
        *tail = json_parse_value(p, depth + 1);
        (*tail)->key = key;
    }
    return j;
}

// Counts the values before any memory is allocated for them. One follows each comma and each opening bracket.
static bool json_is_too_large(Bytes source) {
    if (source.size <= JSON_MAX_VALUES) return false;
    size_t values = 0;
    bool quoted = false;
    for (size_t i = 0; i < source.size; i++) {
        char c = source.at[i];
        if (c == '"') quoted = !quoted;
        else if (quoted && c == '\\') i++;
        else if (!quoted && (c == ',' || c == '[' || c == '{')) values++;
    }
    return values > JSON_MAX_VALUES;
}

// Returns NULL, and sets p->error, unless the source is exactly one object.
static Json *json_parse_whole(JsonParser *p, Bytes source) {
    if (json_is_too_large(source)) {
        p->error = "it has over 4 million values";
        return NULL;
    }
    json_accept(p, "\xEF\xBB\xBF"); // a byte-order mark
    Json *j = json_parse_value(p, 0);
    if (!p->error && j->type != JSON_OBJECT) p->error = "it is not an object";
    if (!p->error) json_skip_space(p);
    if (!p->error && p->at != source.at + source.size) p->error = "more follows the object";
    if (!p->error) return j;
    json_free(j);
    return NULL;
}

// Parses one line of a JSONL file. Returns NULL, and sets *error, if it is not one object.
static Json *json_parse_record(Bytes line, const char **error) {
    JsonParser p = {.at = line.at, .allow_nan = true};
    Json *j = json_parse_whole(&p, line);
    *error = p.error;
    return j;
}

// Parses a file's content. Returns NULL, and sets *why, if it is not one object.
static Json *json_try_parse(Bytes source, Text *why) {
    JsonParser p = {.at = source.at};
    Json *j = json_parse_whole(&p, source);
    if (j) return j;

    size_t line = 1;
    for (const char *s = source.at; s < p.at; s++) line += *s == '\n';
    // UTF-16 starts with a byte-order mark, or with an ASCII character, of whose two bytes exactly one is NUL.
    bool utf16 = starts_with(source.at, "\xFF\xFE") || starts_with(source.at, "\xFE\xFF") ||
                 (source.size > 1 && !source.at[0] != !source.at[1]);
    *why = text("line %zu is not valid JSON: %s", line, utf16 ? "the file is UTF-16, and must be UTF-8" : p.error);
    return NULL;
}

// Parses a file's content, or dies. `path` is for the message.
static Json *json_parse(Bytes source, const char *path) {
    Text why;
    Json *j = json_try_parse(source, &why);
    if (!j && starts_with(source.at, LFS_POINTER))
        die("%s is a Git LFS pointer; fetch the file with `git lfs pull`", path);
    if (!j) die("%s: %s; mend the file or copy it again", path, why.s);
    return j;
}

static Json *json_read(const char *path) {
    Bytes source = read_file(path);
    Json *j = json_parse(source, path);
    free(source.at);
    return j;
}

// ---------------------------------------------------------------------------------------------------------------------
// Looking into a tree. All of these accept NULL, so that calls can be chained without checks.

// Returns the first element of an array or object, or NULL. The others follow it through `next`.
static const Json *json_first(const Json *j) { return j ? j->first : NULL; }

// Returns the value under `key`, or NULL if it is absent or null. Of duplicate keys the last one wins, as in Python.
static const Json *json_get(const Json *object, const char *key) {
    if (!object || object->type != JSON_OBJECT) return NULL;
    const Json *found = NULL;
    for (const Json *j = object->first; j; j = j->next)
        if (equal(j->key, key)) found = j;
    return found && found->type != JSON_NULL ? found : NULL;
}

// Returns a string's content, or "" for anything else.
static const char *json_text(const Json *j) { return j && j->type == JSON_STRING ? j->string : ""; }

// Returns an integer from 0 to 2^53, or SIZE_MAX for anything else.
static size_t json_count(const Json *j) {
    bool whole = j && j->type == JSON_NUMBER && j->number >= 0 && j->number <= 0x1p53 && j->number == floor(j->number);
    return whole ? (size_t)j->number : SIZE_MAX;
}

// ---------------------------------------------------------------------------------------------------------------------
// Writing

// Formats x with the fewest digits that read back exactly, and with a point or an exponent so that Python reads a
// float. JSON has neither NaN nor infinity, so they become null.
static Text json_real(double x) {
    if (!isfinite(x)) return text("null");
    int digits = 6;
    while (digits < 17 && strtod(text("%.*g", digits, x).s, NULL) != x) digits++;
    Text t = text("%.*g", digits, x);
    return strpbrk(t.s, ".e") ? t : text("%s.0", t.s);
}

// Writes a quoted string. A byte that is not valid UTF-8 becomes the replacement character.
static void json_write_bytes(FILE *f, const char *s, size_t size) {
    fputc('"', f);
    for (const char *end = s + size; s < end;) {
        uint32_t code;
        size_t length = max_size(utf8_decode(&code, s, (size_t)(end - s)), 1);
        if (code == '"' || code == '\\') fprintf(f, "\\%c", *s);
        else if (code == '\n') fputs("\\n", f);
        else if (is_control(code) || code == REPLACEMENT_CHARACTER) fprintf(f, "\\u%04x", (unsigned)code);
        else fwrite(s, 1, length, f);
        s += length;
    }
    fputc('"', f);
}

static void json_write_string(FILE *f, const char *s) { json_write_bytes(f, s, strlen(s)); }

// Writes a parsed value on one line.
static void json_write(FILE *f, const Json *j) {
    if (j->type == JSON_STRING) json_write_bytes(f, j->string, j->size);
    else if (j->string) fputs(j->string, f);
    if (j->string) return;
    fputc(j->type == JSON_ARRAY ? '[' : '{', f);
    for (const Json *item = j->first; item; item = item->next) {
        if (item->key) {
            json_write_string(f, item->key);
            fputs(": ", f);
        }
        json_write(f, item);
        if (item->next) fputs(", ", f);
    }
    fputc(j->type == JSON_ARRAY ? ']' : '}', f);
}

// Writes an object with one key on each line. Start it as {.f = file}, put at least one key, and call json_end.
typedef struct {
    FILE *f;
    size_t keys; // written so far
} JsonWriter;

// Writes the key, and returns the stream for its value.
static FILE *json_key(JsonWriter *w, const char *key) {
    fputs(w->keys++ ? ",\n  " : "{\n  ", w->f);
    json_write_string(w->f, key);
    fputs(": ", w->f);
    return w->f;
}

static void json_put_count(JsonWriter *w, const char *key, size_t x) { fprintf(json_key(w, key), "%zu", x); }
static void json_put_real(JsonWriter *w, const char *key, double x) { fputs(json_real(x).s, json_key(w, key)); }
static void json_put_bool(JsonWriter *w, const char *key, bool x) { fputs(x ? "true" : "false", json_key(w, key)); }
static void json_put_string(JsonWriter *w, const char *key, const char *s) { json_write_string(json_key(w, key), s); }
static void json_end(JsonWriter *w) { fputs("\n}\n", w->f); }

#include "core/tensor.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char *const dtype_names[] = {
    [HIPKV_BF16] = "bf16",         [HIPKV_FP16] = "fp16",
    [HIPKV_FP32] = "fp32",         [HIPKV_FP8_E4M3] = "fp8_e4m3",
    [HIPKV_FP8_E5M2] = "fp8_e5m2", [HIPKV_FP8_E4M3_FNUZ] = "fp8_e4m3_fnuz",
    [HIPKV_INT32] = "int32",       [HIPKV_INT64] = "int64",
    [HIPKV_UINT8] = "uint8"};
enum { DTYPE_END = sizeof dtype_names / sizeof *dtype_names };

static bool is_dtype(hipkv_dtype dtype) {
    return dtype > HIPKV_DTYPE_NONE && dtype < DTYPE_END;
}

size_t hipkv_dtype_size(hipkv_dtype dtype) {
    return is_dtype(dtype) ? (size_t)hk_dtype_bytes(dtype) : 0;
}

const char *hipkv_dtype_name(hipkv_dtype dtype) {
    return is_dtype(dtype) ? dtype_names[dtype] : "unknown";
}

/* Whether a later release could take this type here. */
static bool is_meaningful(hipkv_dtype dtype, uint32_t allowed) {
    if (!is_dtype(dtype))
        return dtype >= DTYPE_END;
    const uint32_t kind = HK_TYPE(dtype) & HK_FLOAT_TYPES ? HK_FLOAT_TYPES : HK_INDEX_TYPES;
    return HK_TYPE(dtype) & kind && allowed & kind && !(allowed & HK_MATCHED);
}

void hk_check_dtype(hk_call *call, const char *name, hipkv_dtype dtype, uint32_t allowed) {
    if (is_dtype(dtype) && (allowed & HK_TYPE(dtype)))
        return;
    char list[128] = "";
    for (hipkv_dtype each = 1; each < DTYPE_END; each++) {
        const size_t used = strlen(list);
        if (allowed & HK_TYPE(each))
            snprintf(list + used, sizeof list - used, "%s%s", used ? " or " : "",
                     dtype_names[each]);
    }
    hk_fail(call, is_meaningful(dtype, allowed) ? HIPKV_ERROR_UNSUPPORTED : HIPKV_ERROR_DTYPE,
            "%s has type %s; expected %s", name, hipkv_dtype_name(dtype), list);
}

bool hk_is_given(const hipkv_tensor *tensor) {
    return tensor->data || tensor->dtype || tensor->rank;
}

/* Adds count * |stride| * unit to a span. False if that passes HK_MAX_SPAN_BYTES. */
static bool extend_span(int64_t *span, int64_t count, int64_t stride, int64_t unit) {
    int64_t bytes = 0;
    if (__builtin_mul_overflow(stride, stride < 0 ? -unit : unit, &bytes) ||
        __builtin_mul_overflow(bytes, count, &bytes) || bytes > HK_MAX_SPAN_BYTES - *span)
        return false;
    *span += bytes;
    return true;
}

typedef struct shape_text {
    char text[128];
} shape_text;

static shape_text describe_shape(int rank, const int64_t *extents, bool has_wildcards) {
    shape_text shape = {""};
    for (int i = 0; i < rank; i++) {
        const size_t used = strlen(shape.text), room = sizeof shape.text - used;
        const char *comma = i ? ", " : "";
        if (!has_wildcards || extents[i] >= 0)
            snprintf(shape.text + used, room, "%s%" PRId64, comma, extents[i]);
        else if (extents[i] == HK_ANY)
            snprintf(shape.text + used, room, "%sany", comma);
        else
            snprintf(shape.text + used, room, "%s%" PRId64 " or more", comma, -1 - extents[i]);
    }
    return shape;
}

static void check_shape(hk_call *call, const char *name, const hipkv_tensor *tensor,
                        const hk_shape *expected) {
    HK_REQUIRE(call, tensor->rank == expected->rank,
               "%s has %" PRId32 " dimensions; expected %d, [%s]", name, tensor->rank,
               expected->rank, describe_shape(expected->rank, expected->extents, true).text);
    for (int i = 0; i < expected->rank && !call->status; i++) {
        const int64_t extent = tensor->shape[i], wanted = expected->extents[i];
        HK_REQUIRE(call, wanted >= 0 ? extent == wanted : extent >= -1 - wanted,
                   "%s has shape [%s]; expected [%s]", name,
                   describe_shape(tensor->rank, tensor->shape, false).text,
                   describe_shape(expected->rank, expected->extents, true).text);
        if (extent > INT32_MAX)
            hk_fail(call, HIPKV_ERROR_UNSUPPORTED,
                    "%s has shape [%s]; expected at most %d in each dimension", name,
                    describe_shape(tensor->rank, tensor->shape, false).text, INT32_MAX);
    }
}

/* Whether steps along one dimension reach the first step along another, as in a sliding window. */
static bool overlaps_itself(const hk_tensor *tensor, int rank) {
    for (int i = 0; i < rank; i++)
        for (int j = 0; j < rank; j++) {
            const int64_t near = llabs(tensor->view.strides[i]);
            const int64_t far = llabs(tensor->view.strides[j]);
            if (i != j && far && far < near * tensor->shape[i] && far % near == 0)
                return true;
        }
    return false;
}

hk_tensor hk_check_tensor(hk_call *call, const char *name, const hipkv_tensor *tensor,
                          uint32_t allowed, hk_shape expected) {
    if (!hk_is_given(tensor)) {
        HK_REQUIRE(call, allowed & HK_OPTIONAL, "%s is missing; expected a tensor of shape [%s]",
                   name, describe_shape(expected.rank, expected.extents, true).text);
        return (hk_tensor){0};
    }
    hk_check_dtype(call, name, tensor->dtype, allowed);
    check_shape(call, name, tensor, &expected);
    if (call->status)
        return (hk_tensor){0};

    const int rank = expected.rank, size = hk_dtype_bytes(tensor->dtype);
    bool is_dense = true, is_empty = false;
    hk_tensor checked = {.view = {.data = tensor->data, .dtype = tensor->dtype}};
    for (int i = 0; i < rank; i++) {
        is_dense &= tensor->strides[i] == 0;
        is_empty |= tensor->shape[i] == 0;
        checked.shape[i] = tensor->shape[i];
    }
    hk_check_pointer(call, name, tensor->data, (size_t)size, !is_empty);

    /* A dimension that is never stepped along keeps stride 0, whatever the caller gave it. */
    int64_t span = size, span_below = 0;
    checked.view.is_packed = (uintptr_t)tensor->data % 16 == 0;
    for (int i = rank - 1; i >= 0 && !is_empty && !call->status; i--) {
        const int64_t stride = is_dense ? span / size : tensor->strides[i];
        if (tensor->shape[i] == 1)
            continue;
        HK_REQUIRE(call, stride != 0 || !(allowed & HK_OUTPUT),
                   "%s has stride 0 in dimension %d; expected an output not to overlap itself",
                   name, i);
        if (!extend_span(&span, tensor->shape[i] - 1, stride, size)) {
            hk_fail(call, HIPKV_ERROR_UNSUPPORTED, "%s spans too much; expected at most 2^56 bytes",
                    name);
            break;
        }
        checked.view.strides[i] = stride * size;
        checked.view.is_packed &= i == rank - 1 ? stride == 1 : stride * size % 16 == 0;
        span_below -= hk_min(stride, 0) * size * (tensor->shape[i] - 1);
    }
    if (allowed & HK_OUTPUT && overlaps_itself(&checked, rank))
        call->overlapping_output = name;
    HK_REQUIRE(call, !tensor->data || (uintptr_t)tensor->data > (uint64_t)span_below,
               "%s is at %p, and its negative strides reach below address 0", name, tensor->data);
    return call->status ? (hk_tensor){0} : checked;
}

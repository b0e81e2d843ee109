// Fuzzes every operation's argument checks. The selftest runs once, and its calls are recorded. An
// input picks one and lists changes to it. From then on launches are only counted.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <string>

#include "input.h"
#include "queries.h"
#include "reach.h"

extern "C" {
#include "core/call.h"
#include "tool/selftest/selftest.h"
}

namespace {

using kind = hk::field_kind;

constexpr int MAX_LAYERS = 1 << 16, MAX_LAUNCHES = 100;

// The checks share their code, so coverage tells little. A new refusal counts as progress too.
__attribute__((section("__libfuzzer_extra_counters"), used)) uint8_t outcomes[1 << 16];

bool is_recording = true;
int launches;

// A deep copy of a call's arguments, and every place in it that can be changed.
class arguments {
  public:
    arguments(const hk::layout &layout, const void *original) : root(original) {
        add(&root, kind::struct_pointer, &layout);
    }

    void add(void *at, kind type, const hk::layout *nested = nullptr) {
        if (type == kind::inline_struct)
            return add_fields(at, *nested);
        if (type == kind::tensor)
            return add_tensor(*static_cast<hipkv_tensor *>(at));
        places.push_back({at, type, nested ? nested->size : 0});
        if (nested && get<void *>(at)) {
            put(at, copy(get<void *>(at), nested->size, nested->size));
            add_fields(get<void *>(at), *nested);
        } else if (type == kind::tensor_list && get<void *>(at)) {
            auto *list = (hipkv_tensor *)copy(get<void *>(at), sizeof(hipkv_tensor),
                                              HIPKV_MAX_MERGE_PARTS * sizeof(hipkv_tensor));
            std::fill_n(list + 1, HIPKV_MAX_MERGE_PARTS - 1, list[0]);
            put(at, list);
            std::for_each(list, list + 3, [&](hipkv_tensor &tensor) { add_tensor(tensor); });
        } else if (type == kind::data_list && get<void *>(at)) {
            static std::vector<void *> layers(MAX_LAYERS, *get<void **>(at));
            put(at, layers.data());
        }
    }

    void change(input &in) {
        constexpr double REALS[] = {0, 1, -1, 448, 1e-45, 3e38, HUGE_VAL, NAN};
        const auto [at, type, struct_bytes] = places[in.take(2) % places.size()];
        const int64_t value = in.integer();
        const double real = REALS[(uint64_t)value % std::size(REALS)];
        switch (type) {
        case kind::uint32: // flags, of which one changes beside those that the call needs
            return put(at, value < 0 ? (uint32_t)value : get<uint32_t>(at) ^ 1U << in.take(1) % 32);
        case kind::int32:
        case kind::choice:
        case kind::int64: return change_number(at, type, value, in.take(1) % 2);
        case kind::float32: return put(at, (float)real);
        case kind::float64: return put(at, real);
        case kind::text: return put(at, value < 0 ? "%s%n" : hipkv_sparse_mla_variant(value % 16));
        case kind::struct_pointer: return resize(at, struct_bytes, value);
        case kind::tensor_list:
        case kind::data_list: return put<void *>(at, nullptr);
        // So high that no stride within the limits wraps it.
        default: return put<uintptr_t>(at, value ? (uintptr_t{1} << 57) + (uint8_t)(value - 1) : 0);
        }
    }

    const void *root;

  private:
    struct place {
        void *at;
        kind type;
        size_t struct_bytes;
    };

    void *copy(const void *from, size_t from_bytes, size_t bytes) {
        return std::memcpy(owned.emplace_back(new char[bytes]()).get(), from,
                           std::min(from_bytes, bytes));
    }

    void add_fields(void *start, const hk::layout &layout) {
        for (const hk::field &field : layout.fields)
            add(static_cast<char *>(start) + field.offset, field.kind, field.nested);
    }

    void add_tensor(hipkv_tensor &tensor) {
        add((void *)&tensor.data, kind::data_pointer);
        add(&tensor.dtype, kind::choice);
        add(&tensor.rank, kind::choice);
        for (int i = 0; i < std::max(tensor.rank, 1); i++) {
            add(&tensor.shape[i], kind::int64);
            add(&tensor.strides[i], kind::int64);
        }
    }

    // A size must change in every tensor at once to get past the checks of shapes.
    void change_number(void *at, kind type, int64_t value, bool is_everywhere) {
        const auto read = [](const void *from, kind as) {
            return as == kind::int64 ? get<int64_t>(from) : get<int32_t>(from);
        };
        const int64_t old = read(at, type);
        for (const place &other : places) {
            const bool is_size = other.type == kind::int32 || other.type == kind::int64;
            if (other.at != at && !(is_everywhere && is_size && read(other.at, other.type) == old))
                continue;
            if (other.type == kind::int64)
                put(other.at, value);
            else
                put(other.at, (int32_t)value);
        }
    }

    // A struct of another release, in an allocation of just its size, so that ASan sees a read past
    // it. A negative value puts a byte that is not zero at its end.
    void resize(void *at, size_t known_bytes, int64_t value) {
        const void *old = get<void *>(at);
        if (!old || value == 0 || get<uint32_t>(old) != known_bytes)
            return put<void *>(at, nullptr);
        const uint32_t bytes = 4 + 4 * (uint32_t)((uint64_t)value % 1031);
        char *resized = static_cast<char *>(copy(old, known_bytes, bytes));
        if (value < 0 && bytes > known_bytes)
            resized[bytes - 1] = 1;
        put(resized, bytes);
        put(at, resized);
    }

    std::vector<place> places;
    std::vector<std::unique_ptr<char[]>> owned;
};

std::map<std::string_view, std::vector<std::unique_ptr<arguments>>> recorded;

hipkv_status run(const hk::operation &operation, const void *args, const hipkv_launch *launch) {
    launches = 0;
    const hipkv_status status = operation.run(args, launch);
    std::string outcome = "hipkv_" + std::string(operation.name);
    if (status) {
        const std::string_view text = hipkv_last_error();
        require(error_names(outcome.c_str()), "the text does not name the operation");
        require(!launches || launches == MAX_LAUNCHES, "a refused call launched a kernel");
        std::copy_if(text.begin(), text.end(), std::back_inserter(outcome),
                     [](char letter) { return letter > 'f'; });
    }
    outcomes[std::hash<std::string>{}(outcome) % sizeof outcomes] = 1;
    return status;
}

} // namespace

extern "C" {

decltype(hk_begin) __real_hk_begin;
decltype(hk_platform_launch) __real_hk_platform_launch;

hk_call __wrap_hk_begin(const char *name, void *args, size_t bytes, const void *given,
                        uint32_t known_flags, const hipkv_launch *launch) {
    for (const hk::operation &operation : hk::operations)
        if (is_recording && operation.name == name + std::strlen("hipkv_")) {
            recorded[operation.name].push_back(std::make_unique<arguments>(*operation.args, given));
            note_call(operation, given);
        }
    return __real_hk_begin(name, args, bytes, given, known_flags, launch);
}

// A call that is split into very many launches is cut short.
hipError_t __wrap_hk_platform_launch(const hk_device *device, hk_kernel *kernel, hk_grid grid,
                                     void **parameters, hipStream_t stream, bool pdl) {
    if (is_recording)
        return __real_hk_platform_launch(device, kernel, grid, parameters, stream, pdl);
    require(grid.blocks > 0 && grid.blocks <= (uint32_t)device->max_blocks,
            "the grid is past its limit");
    require(kernel->shared_bytes <= device->shared_bytes, "shared memory is past its limit");
    return ++launches < MAX_LAUNCHES ? hipSuccess : hipErrorInvalidValue;
}

int LLVMFuzzerInitialize(int * /* argc */, char *** /* argv */) {
    for (int i = 0; const selftest *check = selftest_at(i); i++) {
        random_seed(0);
        require(!check->run(), ("selftest " + std::string(check->name) + " failed").c_str());
        mirror_free_all();
    }
    is_recording = false;
    const std::string missing = unreached();
    require(missing.empty(), ("no check of the selftest uses these:\n" + missing).c_str());
    std::fprintf(stderr, "fuzzing %zu operations\n", recorded.size());
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    input in = {data, data + size};
    const size_t target = in.take(1) % (hk::operations.size() + 2);
    if (target >= hk::operations.size()) {
        (target % 2 ? fuzz_format_info : fuzz_cost_table)(in);
        return 0;
    }
    const hk::operation &operation = hk::operations[target];
    const auto &calls = recorded[operation.name];
    arguments args(*operation.args, calls[in.take(2) % calls.size()]->root);

    static const hk::layout opaque_launch = {"launch", sizeof(hipkv_launch), true, {}};
    hipkv_launch usual = HIPKV_INIT(hipkv_launch);
    usual.workspace = reinterpret_cast<void *>(uintptr_t{1} << 57);
    usual.workspace_bytes = SIZE_MAX;
    hipkv_launch *launch = &usual;
    args.add((void *)&launch, kind::struct_pointer, &opaque_launch);
    args.add(&launch->flags, kind::uint32);
    args.add((void *)&launch->workspace, kind::data_pointer);
    args.add(&launch->workspace_bytes, kind::int64);
    args.add((void *)&launch->fault, kind::data_pointer);
    while (in.at < in.end)
        args.change(in);

    hipkv_plan plan = HIPKV_INIT(hipkv_plan);
    usual.plan = &plan;
    const hipkv_status answer = run(operation, args.root, &usual);
    require(!launches, "planning launched a kernel");
    require(run(operation, args.root, launch) || !answer,
            "a call passed that its planning refused");
    return 0;
}

} // extern "C"

// From C++17: copies a page in every layer, and reads the fault that a bad page leaves.
#include <hipkv/hipkv.h>

#include <array>
#include <cstdio>
#include <stdexcept>

namespace {

void check(hipkv_status status) {
    if (status != HIPKV_SUCCESS)
        throw std::runtime_error(hipkv_last_error());
}

// A copy of a value in device memory.
template <typename Value>
struct on_device {
    void *data = nullptr;

    explicit on_device(const Value &value) {
        check(hipkv_malloc(&data, sizeof value));
        check(hipkv_memcpy(data, &value, sizeof value));
    }
    on_device(const on_device &) = delete;
    on_device &operator=(const on_device &) = delete;
    ~on_device() { hipkv_free(data); }

    Value read() const {
        Value value;
        check(hipkv_memcpy(&value, data, sizeof value));
        return value;
    }
};

} // namespace

int main() try {
    // Two layers of three pages, each of one number.
    const on_device memory(std::array{10, 11, 12, 20, 21, 22});
    auto pool = HIPKV_INIT(hipkv_pool);
    pool.data = memory.data;
    pool.num_layers = 2;
    pool.num_pages = 3;
    pool.row_bytes = sizeof(int);

    const on_device from(std::array{0, 99}), to(std::array{2, 1});
    auto args = HIPKV_INIT(hipkv_copy_pages_args);
    args.source = args.destination = &pool;
    args.source_pages = hipkv_tensor_1d(from.data, HIPKV_INT32, 2);
    args.destination_pages = hipkv_tensor_1d(to.data, HIPKV_INT32, 2);

    const on_device record(hipkv_fault{});
    auto launch = HIPKV_INIT(hipkv_launch);
    launch.fault = static_cast<hipkv_fault *>(record.data);
    check(hipkv_copy_pages(&args, &launch));

    const hipkv_fault_info fault = hipkv_decode_fault(record.read());
    if (memory.read() != std::array{10, 11, 10, 20, 21, 20} || fault.kind != HIPKV_FAULT_PAGE)
        throw std::runtime_error("the copy went wrong");
    std::printf("pair 0 was copied; pair %d names a page past the pool\n", fault.row);
} catch (const std::exception &error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
}

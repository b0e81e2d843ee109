#include "queries.h"

#include <algorithm>
#include <string>
#include <sys/mman.h>
#include <unistd.h>
#include <vector>

// These headers are C.
#define _Static_assert static_assert
extern "C" {
#include "ops/attention/cost_file.h"
#include "ops/attention/tuning.h"
}

namespace {

// The library never frees a table that it has accepted.
constexpr int MAX_LOADED_TABLES = 2000;

std::string built_in_table() {
    char *text = nullptr;
    size_t size = 0;
    FILE *file = open_memstream(&text, &size);
    hipkv_private_write_costs(file, hipkv_private_built_in_costs());
    std::fclose(file);
    std::string table(text, size);
    std::free(text);
    return table;
}

void change_text(std::string &text, input &in) {
    const size_t at = in.take(2) % (text.size() + 1), form = in.take(1) % 5;
    const size_t end = std::min(text.find('\n', at), text.size());
    const size_t value = std::min(text.rfind(':', end), end);
    if (form == 0)
        text.replace(at, 1, 1, (char)in.take(1));
    else if (form == 1)
        text.erase(at, (size_t)in.integer());
    else if (form == 2)
        text.insert(at, size_t{1} << in.take(1) % 18, '9');
    else if (form == 3)
        text += text.substr(at, end + 1 - at);
    else
        text.replace(value, end - value, ": " + std::to_string((double)in.integer() / 8));
}

std::string path_in_use() {
    const char *path = nullptr;
    require(!hipkv_get_cost_table_path(&path), "no table is in use");
    return path ? path : "";
}

} // namespace

// The struct has any release's size, and just that much memory, so that ASan sees a write past it.
void fuzz_format_info(input &in) {
    const auto format = (hipkv_format)in.integer(), page_size = (int32_t)in.integer();
    std::vector<char> bytes(sizeof(uint32_t) + in.take(1));
    put(bytes.data(), (uint32_t)bytes.size());
    auto *info = reinterpret_cast<hipkv_format_info *>(bytes.data());
    if (hipkv_get_format_info(format, page_size, in.take(1) == 1 ? nullptr : info))
        require(error_names("hipkv_get_format_info"), "the text does not name the function");
    else if (bytes.size() >= sizeof *info)
        require(info->page_bytes >= int64_t{info->row_bytes} * page_size, "a page is too small");
}

void fuzz_cost_table(input &in) {
    static const std::string table = built_in_table();
    static const int file = memfd_create("costs", 0);
    static const std::string path = "/proc/self/fd/" + std::to_string(file);
    static int loaded;
    std::string text = table;
    while (in.at < in.end)
        change_text(text, in);
    require(!ftruncate(file, 0) &&
                pwrite(file, text.data(), text.size(), 0) == (ssize_t)text.size(),
            "the table was not written");

    hk_costs costs = *hipkv_private_built_in_costs();
    char problem[HK_COST_PROBLEM_BYTES];
    const bool is_valid = hk_read_cost_file(path.c_str(), &costs, problem);
    require(is_valid || text != table, "the built-in table is refused");
    if (is_valid && loaded == MAX_LOADED_TABLES)
        return;
    loaded += is_valid;
    require(!hipkv_load_cost_table(path.c_str()) == is_valid, "loading and reading disagree");
    require(is_valid || error_names("hipkv_load_cost_table"),
            "the text does not name the function");
    require(path_in_use() == (is_valid ? path : ""), "the wrong table is in use");
    // So that a finding replays alone.
    require(!hipkv_load_cost_table(nullptr), "the built-in costs did not come back");
}

#include <stdio.h>
#include <stdlib.h>

#include "tool/tool.h"

bool print_machine(void) {
    printf("build    hipkv %s for %s: %s\n", hipkv_version(), hipkv_platform(),
           hipkv_architectures());
    hipkv_device_info device = HIPKV_INIT(hipkv_device_info);
    if (hipkv_get_device_info(&device) != HIPKV_SUCCESS) {
        fprintf(stderr, "%s\n", hipkv_last_error());
        return false;
    }
    size_t available = 0, total = 0;
    HIP_MUST(hipMemGetInfo(&available, &total));
    printf("device   %d: %s (%s)\n", device.index, device.name, device.architecture);
    printf("         %d compute units, waves of %d, %d KiB of shared memory a block, %.1f GiB\n",
           device.compute_units, device.wave_size, device.shared_memory_bytes / 1024,
           (double)total * 0x1p-30);
    if (!runs_on_cpu())
        printf("runtime  %d\n", device.runtime_version);
    for (int i = 0; hipkv_sparse_mla_variant(i); i++)
        printf("%-8s %s\n", i ? "" : "variants", hipkv_sparse_mla_variant(i));
    const char *table = NULL;
    if (hipkv_get_cost_table_path(&table) != HIPKV_SUCCESS) {
        fprintf(stderr, "%s\n", hipkv_last_error());
        return false;
    }
    printf("costs    %s%s\n", table ? "from " : "built in", table ? table : "");
    return true;
}

int info_main(int argc, char **argv) {
    read_options(argc, argv, NULL,
                 "Describes the build, the current device, its attention variants and their costs.",
                 (command_option[]){{0}});
    return print_machine() ? EXIT_SUCCESS : EXIT_FAILURE;
}

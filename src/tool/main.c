#include <hipkv/hipkv.h>
#include <stdio.h>

int main(void) {
    printf("hipkv %s for %s: %s\n", hipkv_version(), hipkv_platform(), hipkv_architectures());
    hipkv_device_info device = HIPKV_INIT(hipkv_device_info);
    if (hipkv_get_device_info(&device) != HIPKV_SUCCESS) {
        fprintf(stderr, "%s\n", hipkv_last_error());
        return 1;
    }
    printf("device %d: %s\n", device.index, device.name);
    return 0;
}

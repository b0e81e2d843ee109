set(hipkv_architectures ${HIPKV_ARCHITECTURES})
if(NOT hipkv_architectures)
    set(hipkv_architectures gfx942)
endif()
hipkv_list_chips(amd_chips "^[CR]DNA ")
if(NOT "${hipkv_architectures}" IN_LIST amd_chips)
    message(FATAL_ERROR "The emulator runs one of ${amd_chips}, not '${hipkv_architectures}'")
endif()

target_compile_definitions(hipkv_private INTERFACE HK_EMULATOR __${hipkv_architectures}__)
# The shadow stack would not follow a switch of fibers.
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
    target_compile_options(hipkv_private INTERFACE -fcf-protection=none)
endif()
# -O3 doubles the build and gains little; AMD's vectors are wider than the host's registers.
list(APPEND hipkv_kernel_flags -O2 -Wno-psabi)

# The emulated machine has state, so the library alone holds it.
set(hipkv_runtime_sources ${hipkv_runtime_dir}/platform.c)
file(GLOB hipkv_emulator_sources CONFIGURE_DEPENDS ${hipkv_runtime_dir}/*.c)
list(REMOVE_ITEM hipkv_emulator_sources ${hipkv_runtime_sources} ${hipkv_runtime_dir}/lds_hooks.c)
set(hipkv_runtime_libraries ${CMAKE_DL_LIBS})

if(HIPKV_COUNT_LDS)
    if(HIPKV_SANITIZE OR NOT CMAKE_CXX_COMPILER_ID STREQUAL GNU)
        message(FATAL_ERROR "HIPKV_COUNT_LDS needs GCC, and excludes HIPKV_SANITIZE")
    endif()
    list(APPEND hipkv_runtime_sources ${hipkv_runtime_dir}/lds_hooks.c)
    # Each access must keep the width, and the one place in the code, that the source gives it.
    list(APPEND hipkv_kernel_flags -O1 -g1 -fno-tree-sra -fno-thread-jumps -fno-tree-ch
        -fsanitize=kernel-address --param=asan-instrumentation-with-call-threshold=0)
endif()

if(HIPKV_SANITIZE)
    add_compile_definitions(HK_SANITIZE)
    # The sanitiser would intercept every look-up of the running fiber.
    add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -g1
        -ftls-model=initial-exec)
    add_link_options(-fsanitize=address,undefined)
    list(APPEND hipkv_kernel_flags -O1)
endif()

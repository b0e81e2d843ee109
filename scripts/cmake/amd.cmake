include(${CMAKE_CURRENT_LIST_DIR}/rocm.cmake)
find_program(HIPKV_HIP_COMPILER NAMES amdclang++ clang++-22 hipcc clang++ HINTS ${rocm_hints}
    PATH_SUFFIXES lib/llvm/bin llvm/bin bin REQUIRED DOC "Compiles .hip files for AMD")

# Code objects of version 4 load in ROCm 5.2 to 7.
set(hipkv_kernel_command ${HIPKV_HIP_COMPILER} -x hip -std=c++17 -O3 -fPIC -fvisibility=hidden
    -nogpuinc -nogpulib -mcode-object-version=4 -D__HIP_PLATFORM_AMD__
    ${hipkv_kernel_flags} ${hipkv_warnings} -Wno-unused-command-line-argument)
if(NOT HIPKV_HIP_INCLUDE_DIR STREQUAL /usr/include)
    list(APPEND hipkv_kernel_command -isystem ${HIPKV_HIP_INCLUDE_DIR})
endif()
set(hipkv_kernel_postprocess ${CMAKE_OBJCOPY} --redefine-syms=${hipkv_runtime_dir}/symbols.map)

# Unless told which, build every target that this compiler knows: ROCm 6 predates gfx950.
set(hipkv_architectures ${HIPKV_ARCHITECTURES})
if(NOT hipkv_architectures)
    set(probe ${PROJECT_BINARY_DIR}/probe.hip)
    file(CONFIGURE OUTPUT ${probe} CONTENT [[
#include "target/compiled.h"
#if HK_WAVE_SIZE == 32 && !__has_builtin(__builtin_amdgcn_ballot_w32)
#error
#endif
]])
    hipkv_list_chips(default_chips "^[CR]DNA .* COMPILE$")
    foreach(architecture IN LISTS default_chips)
        execute_process(COMMAND ${hipkv_kernel_command} --offload-arch=${architecture}
            --cuda-device-only -fsyntax-only ${hipkv_include_flags} ${probe}
            RESULT_VARIABLE failed ERROR_VARIABLE why OUTPUT_QUIET)
        if(failed)
            message(STATUS "hipkv: ${HIPKV_HIP_COMPILER} cannot build ${architecture}")
        else()
            list(APPEND hipkv_architectures ${architecture})
        endif()
    endforeach()
    if(NOT hipkv_architectures)
        message(FATAL_ERROR
            "${HIPKV_HIP_COMPILER} builds none of ${default_chips}:\n${why}\n${rocm_advice}")
    endif()
endif()
list(TRANSFORM hipkv_architectures PREPEND --offload-arch= OUTPUT_VARIABLE offload_flags)
list(APPEND hipkv_kernel_command ${offload_flags})

# Chips that share a compiled chip's code get it at run time: see hip/runtime/amd/bundle.c.
foreach(architecture IN LISTS hipkv_architectures)
    string(TOUPPER ${architecture} target)
    hipkv_list_chips(sharing_chips " ${target} SHARE$")
    list(APPEND hipkv_architectures ${sharing_chips})
endforeach()
list(REMOVE_DUPLICATES hipkv_architectures)

target_compile_definitions(hipkv_private INTERFACE __HIP_PLATFORM_AMD__)
target_include_directories(hipkv_private SYSTEM INTERFACE ${HIPKV_HIP_INCLUDE_DIR})
file(GLOB hipkv_runtime_sources CONFIGURE_DEPENDS ${hipkv_runtime_dir}/*.c)
set(hipkv_runtime_libraries ${CMAKE_DL_LIBS})
set(hipkv_static_flags -ldl)

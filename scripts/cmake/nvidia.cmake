# HIP on CUDA: nvcc compiles the .hip files, and the CUDA runtime is linked statically.
find_package(CUDAToolkit 12 REQUIRED)

# Unless told which, build every target that this toolkit knows: CUDA 12.8 brought Blackwell.
set(hipkv_architectures ${HIPKV_ARCHITECTURES})
if(NOT hipkv_architectures)
    execute_process(COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} --list-gpu-code OUTPUT_VARIABLE known)
    hipkv_list_chips(default_chips "^NVIDIA .* COMPILE$")
    foreach(architecture IN LISTS default_chips)
        string(REGEX MATCH "sm_[0-9]+" without_suffix ${architecture})
        if(known MATCHES "${without_suffix}\n")
            list(APPEND hipkv_architectures ${architecture})
        else()
            message(STATUS "hipkv: ${CUDAToolkit_NVCC_EXECUTABLE} cannot build ${architecture}")
        endif()
    endforeach()
    hipkv_list_chips(ptx_chips "^NVIDIA .* PTX$")
    list(TRANSFORM ptx_chips REPLACE sm_ compute_)
    list(APPEND hipkv_architectures ${ptx_chips})
endif()

set(host_flags -fPIC -fvisibility=hidden -fno-threadsafe-statics ${hipkv_kernel_flags})
list(JOIN host_flags , host_flags)
set(hipkv_kernel_command ${CMAKE_CXX_COMPILER_LAUNCHER} ${CUDAToolkit_NVCC_EXECUTABLE}
    -x cu -std=c++17 -O3 --fmad=false
    -Xcompiler=${host_flags} -Xfatbin=-compress-all)
if(HIPKV_WERROR)
    list(APPEND hipkv_kernel_command --Werror=all-warnings)
endif()
set(hipkv_hopper_command ${hipkv_kernel_command} -gencode=arch=compute_90a,code=sm_90a)
# sm_80-on-sm_90 is the source for the first as machine code for the second, to test it there.
foreach(architecture IN LISTS hipkv_architectures)
    string(REGEX REPLACE "^[a-z]+_([^-]+).*" "compute_\\1" virtual ${architecture})
    string(REGEX REPLACE ".*-on-" "" real ${architecture})
    list(APPEND hipkv_kernel_command -gencode=arch=${virtual},code=${real})
endforeach()

option(HIPKV_HOPPER "Add the kernels that only sm_90a can run" ON)
if(HIPKV_HOPPER AND sm_90a IN_LIST hipkv_architectures)
    file(GLOB_RECURSE hipkv_hopper_sources CONFIGURE_DEPENDS
        ${PROJECT_SOURCE_DIR}/hip/kernels/*.sm_90a.hip)
    target_compile_definitions(hipkv_private INTERFACE HK_HOPPER_KERNELS)
endif()

set(hipkv_runtime_sources ${hipkv_runtime_dir}/platform.c ${hipkv_runtime_dir}/target_probe.hip)
set(hipkv_runtime_libraries CUDA::cudart_static stdc++)
set(hipkv_static_flags "-lcudart_static -lstdc++ -ldl -lrt")

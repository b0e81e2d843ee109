# Chooses the platform and defines hipkv_add_sources. Each platform's module sets:
#   hipkv_architectures      what the library has code for
#   hipkv_runtime_sources    its side of hip/runtime/platform.h
#   hipkv_runtime_libraries
#   hipkv_static_flags       the same, for pkg-config
#   hipkv_kernel_command     how a .hip file is compiled; unset where the C++ compiler does it

set(hipkv_platform "${HIPKV_PLATFORM}")
if(NOT hipkv_platform)
    if(EXISTS /dev/kfd)
        set(hipkv_platform amd)
    elseif(EXISTS /dev/nvidiactl OR EXISTS /usr/lib/wsl/lib/libcuda.so)
        set(hipkv_platform nvidia)
    else()
        set(hipkv_platform emulator)
    endif()
    message(STATUS "hipkv: HIPKV_PLATFORM is unset; the devices here call for ${hipkv_platform}")
endif()
if(NOT hipkv_platform MATCHES "^(amd|nvidia|emulator)$")
    message(FATAL_ERROR "HIPKV_PLATFORM is '${hipkv_platform}'; expected amd, nvidia or emulator")
endif()

include(${CMAKE_CURRENT_LIST_DIR}/targets.cmake)
set(hipkv_runtime_dir ${PROJECT_SOURCE_DIR}/hip/runtime/${hipkv_platform})
set(hipkv_include_dirs ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src
    ${PROJECT_SOURCE_DIR}/hip ${hipkv_runtime_dir})
list(TRANSFORM hipkv_include_dirs PREPEND -I OUTPUT_VARIABLE hipkv_include_flags)
set(hipkv_warnings -Wall -Wextra -Wshadow)
if(HIPKV_WERROR)
    list(APPEND hipkv_warnings -Werror)
endif()
# Every target must round alike, so nothing is fused unless the source says so.
set(hipkv_kernel_flags -fno-strict-aliasing -ffp-contract=off -fno-exceptions -fno-rtti)

include(${CMAKE_CURRENT_LIST_DIR}/${hipkv_platform}.cmake)

list(JOIN hipkv_architectures " " architecture_text)
message(STATUS "hipkv: building for ${hipkv_platform}: ${architecture_text}")
target_include_directories(hipkv_private INTERFACE ${hipkv_include_dirs})
target_compile_definitions(hipkv_private INTERFACE
    _GNU_SOURCE HK_PLATFORM="${hipkv_platform}" HK_ARCHITECTURES="${architecture_text}")
target_compile_options(hipkv_private INTERFACE ${hipkv_warnings} -ffp-contract=off
    "$<$<COMPILE_LANGUAGE:C>:-Wvla;-Wmissing-prototypes>")

# One rule serves hipcc, amdclang++, clang++ and nvcc. CMake's own HIP language rejects hipcc.
function(hipkv_compile_kernel source object)
    file(RELATIVE_PATH name ${PROJECT_SOURCE_DIR} ${source})
    if(source IN_LIST hipkv_hopper_sources)
        set(hipkv_kernel_command ${hipkv_hopper_command})
    elseif(hipkv_platform STREQUAL amd AND name MATCHES "/topk\\.hip$")
        # clang 20 bundles a thread's scores into vectors, which then spill on CDNA.
        list(APPEND hipkv_kernel_command -fno-slp-vectorize)
    endif()
    get_filename_component(directory ${object} DIRECTORY)
    file(MAKE_DIRECTORY ${directory})
    if(hipkv_kernel_postprocess)
        set(postprocess COMMAND ${hipkv_kernel_postprocess} ${object})
    endif()
    add_custom_command(OUTPUT ${object}
        COMMAND ${hipkv_kernel_command} ${hipkv_include_flags} -MD -MF ${object}.d
            -c ${source} -o ${object}
        ${postprocess}
        DEPENDS ${source} DEPFILE ${object}.d COMMENT "Building HIP object ${name}" VERBATIM)
endfunction()

# Adds C and HIP files to a target.
function(hipkv_add_sources target)
    foreach(source IN LISTS ARGN)
        if(source MATCHES "\\.hip$" AND hipkv_kernel_command)
            file(RELATIVE_PATH name ${PROJECT_SOURCE_DIR} ${source})
            set(object ${CMAKE_CURRENT_BINARY_DIR}/${target}.kernels/${name}.o)
            hipkv_compile_kernel(${source} ${object})
            set(source ${object})
        elseif(source MATCHES "\\.hip$")
            set_source_files_properties(${source} PROPERTIES
                LANGUAGE CXX COMPILE_OPTIONS "${hipkv_kernel_flags}")
        endif()
        target_sources(${target} PRIVATE ${source})
    endforeach()
    target_link_libraries(${target} PRIVATE $<BUILD_INTERFACE:hipkv_private>
        ${hipkv_runtime_libraries} Threads::Threads m)
endfunction()

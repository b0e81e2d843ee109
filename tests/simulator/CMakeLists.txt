# The stand-in for libamdhip64. scripts/simulate builds it for this machine's CPU; it is not installed.
cmake_minimum_required(VERSION 3.22)
project(hipkv_simulator LANGUAGES C)
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(root ${PROJECT_SOURCE_DIR}/../..)

include(${root}/scripts/cmake/rocm.cmake)
find_path(LLVM_INCLUDE_DIR llvm-c/Disassembler.h PATHS /usr/lib/llvm-22/include NO_DEFAULT_PATH REQUIRED)
find_library(LLVM_LIBRARY LLVM PATHS /usr/lib/llvm-22/lib NO_DEFAULT_PATH REQUIRED)
find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(msgpack REQUIRED IMPORTED_TARGET msgpack)

file(GLOB sources CONFIGURE_DEPENDS *.c)
set(emulator ${root}/hip/runtime/emulator)
add_library(simulator SHARED ${sources} ${emulator}/devices.c ${emulator}/streams.c)
target_include_directories(simulator PRIVATE ${root}/hip ${root}/include)
target_include_directories(simulator SYSTEM PRIVATE ${LLVM_INCLUDE_DIR} ${HIPKV_HIP_INCLUDE_DIR})
target_compile_definitions(simulator PRIVATE _GNU_SOURCE __HIP_PLATFORM_AMD__ HK_EMULATOR_PREFIX="")
# Without -Bsymbolic, its calls to itself could reach another HIP runtime.
target_compile_options(simulator PRIVATE -O3 -g1 -march=native -ffp-contract=off -fno-math-errno
    -fno-trapping-math -fopenmp-simd -Wall -Wextra -Wno-missing-field-initializers
    -Wno-deprecated-declarations $<$<BOOL:$ENV{HIPKV_WERROR}>:-Werror>)
# For a CPU that is newer than itself, GCC tunes to one with half the vector width.
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
    target_compile_options(simulator PRIVATE -mtune=skylake)
endif()
target_link_options(simulator PRIVATE LINKER:-Bsymbolic,-z,defs)
target_link_libraries(simulator PRIVATE
    ${LLVM_LIBRARY} PkgConfig::msgpack Threads::Threads ${CMAKE_DL_LIBS} m)
set_target_properties(simulator PROPERTIES
    OUTPUT_NAME amdhip64 SOVERSION 7 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

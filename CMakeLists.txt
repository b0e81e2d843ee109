cmake_minimum_required(VERSION 3.22)

file(STRINGS include/hipkv/base.h version_lines REGEX "define HIPKV_VERSION_")
string(REGEX MATCHALL "[0-9]+" version "${version_lines}")
list(JOIN version . version)
project(hipkv VERSION ${version} LANGUAGES C CXX
    DESCRIPTION "Paged KV cache and MLA attention kernels")

set(HIPKV_PLATFORM "$ENV{HIPKV_PLATFORM}" CACHE STRING
    "amd, nvidia or emulator; empty picks the GPU that is present, else the emulator")
set(HIPKV_ARCHITECTURES "" CACHE STRING "Targets to build; empty picks the platform's usual ones")
option(HIPKV_BUILD_TOOL "Build the hipkv command" ${PROJECT_IS_TOP_LEVEL})
option(HIPKV_BUILD_TESTS "Build the tests, which need Criterion" OFF)
option(HIPKV_BUILD_FUZZER "Build the fuzzer, which needs the emulator and Clang for C" OFF)
option(HIPKV_INSTALL "Define install rules" ${PROJECT_IS_TOP_LEVEL})
option(HIPKV_BUILD_PYTHON "Build the Python module, which needs nanobind" OFF)
option(HIPKV_WERROR "Make warnings errors" OFF)
option(HIPKV_COUNT_LDS "Build the emulator to count LDS bank conflicts; needs GCC" OFF)
option(HIPKV_SANITIZE "Build the emulator with ASan and UBSan" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(Threads REQUIRED)
include(GNUInstallDirs)

# hipkv_private: how every file of the project is compiled.
add_library(hipkv_private INTERFACE)
include(scripts/cmake/platform.cmake)

set(public_headers $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
    $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
add_library(hipkv_static STATIC)
add_library(hipkv::static ALIAS hipkv_static)
file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS src/core/*.c src/ops/*.c hip/kernels/*.hip)
list(FILTER library_sources EXCLUDE REGEX "\\.sm_90a\\.hip$")
if(HIPKV_PLATFORM STREQUAL nvidia)
    list(FILTER library_sources EXCLUDE REGEX "\\.cdna\\.hip$")
else()
    list(FILTER library_sources EXCLUDE REGEX "\\.nvidia\\.hip$")
    target_compile_definitions(hipkv_private INTERFACE HK_CDNA_KERNELS)
endif()
hipkv_add_sources(hipkv_static ${library_sources} ${hipkv_hopper_sources}
    ${hipkv_runtime_sources} ${hipkv_emulator_sources})
target_include_directories(hipkv_static PUBLIC ${public_headers})
set_target_properties(hipkv_static PROPERTIES OUTPUT_NAME hipkv EXPORT_NAME static)

# The shared library is the whole static one, so that kernels compile once.
file(CONFIGURE OUTPUT empty.c CONTENT "typedef int hipkv_not_empty;\n")
add_library(hipkv SHARED ${PROJECT_BINARY_DIR}/empty.c)
add_library(hipkv::hipkv ALIAS hipkv)
target_include_directories(hipkv PUBLIC ${public_headers})
target_link_libraries(hipkv PRIVATE -Wl,--whole-archive hipkv_static -Wl,--no-whole-archive)
set(exports ${PROJECT_SOURCE_DIR}/scripts/cmake/exports.map)
# nodelete: the GPU runtime keeps pointers to our kernels.
target_link_options(hipkv PRIVATE LINKER:--version-script=${exports},-z,nodelete,--as-needed)
set_target_properties(hipkv PROPERTIES
    VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR} LINK_DEPENDS ${exports})

if(HIPKV_BUILD_TOOL OR HIPKV_BUILD_TESTS)
    # The reference, and kernels that probe or time the device. They use the public library.
    add_library(hipkv_reference STATIC)
    file(GLOB reference_sources CONFIGURE_DEPENDS src/reference/*.c src/harness/*.c hip/probes/*.hip)
    hipkv_add_sources(hipkv_reference ${reference_sources} ${hipkv_runtime_sources})
    target_link_libraries(hipkv_reference PUBLIC hipkv)
endif()

if(HIPKV_BUILD_TOOL)
    add_executable(hipkv_tool)
    file(GLOB_RECURSE tool_sources CONFIGURE_DEPENDS src/tool/*.c)
    hipkv_add_sources(hipkv_tool ${tool_sources})
    target_link_libraries(hipkv_tool PRIVATE hipkv_reference)
    set_target_properties(hipkv_tool PROPERTIES OUTPUT_NAME hipkv BUILD_RPATH_USE_ORIGIN ON)
endif()

if(HIPKV_INSTALL)
    include(scripts/cmake/install.cmake)
endif()

if(HIPKV_BUILD_PYTHON)
    add_subdirectory(src/python)
endif()

if(HIPKV_BUILD_TESTS)
    add_subdirectory(tests)
endif()

if(HIPKV_BUILD_FUZZER)
    add_subdirectory(tests/fuzz)
endif()

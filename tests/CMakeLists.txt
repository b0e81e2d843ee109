find_package(PkgConfig REQUIRED)
pkg_check_modules(criterion REQUIRED IMPORTED_TARGET criterion)

add_executable(hipkv_tests)
file(GLOB test_sources CONFIGURE_DEPENDS *.c core/*.c ops/*/*.c runtime/*.c target/*.c)
hipkv_add_sources(hipkv_tests ${test_sources} releases/read.c)

# The stored bytes are compiled in, so that the suite runs without the checkout.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS releases/0.1.bin)
file(READ releases/0.1.bin stored HEX)
string(REGEX REPLACE "(..)" "0x\\1," stored ${stored})
file(CONFIGURE OUTPUT bytes_of_0_1.c CONTENT "const unsigned char bytes_of_0_1[] = {${stored}};
const unsigned long size_of_0_1 = sizeof bytes_of_0_1;\n")
target_sources(hipkv_tests PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/bytes_of_0_1.c)

if(HIPKV_BUILD_TOOL)
    set(tune ${PROJECT_SOURCE_DIR}/src/tool/tune)
    hipkv_add_sources(hipkv_tests tool/command.c tool/fit.c tool/watch.c
        ${tune}/fit.c ${tune}/verdict.c ${tune}/watch.c)
    add_dependencies(hipkv_tests hipkv_tool)
endif()
target_include_directories(hipkv_tests PRIVATE .)
target_link_libraries(hipkv_tests PRIVATE hipkv_reference PkgConfig::criterion)
set_target_properties(hipkv_tests PROPERTIES
    OUTPUT_NAME hipkv-tests RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} BUILD_RPATH_USE_ORIGIN ON)
# The loops that matter are in the library and the reference.
target_compile_options(hipkv_tests PRIVATE -O1)

if(hipkv_platform STREQUAL amd)
    add_library(hipkv_mock_runtime SHARED amd/mock_runtime.c)
    target_link_libraries(hipkv_mock_runtime PRIVATE hipkv_private)
    set_target_properties(hipkv_mock_runtime PROPERTIES
        OUTPUT_NAME amdhip64 SOVERSION 7 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/mock)

    add_executable(hipkv_amd_tests amd/binding.c)
    add_dependencies(hipkv_amd_tests hipkv_mock_runtime)
    target_compile_definitions(hipkv_amd_tests PRIVATE
        MOCK_RUNTIME="$<TARGET_FILE:hipkv_mock_runtime>")
    target_link_libraries(hipkv_amd_tests PRIVATE
        hipkv hipkv_private PkgConfig::criterion ${CMAKE_DL_LIBS})
    set_target_properties(hipkv_amd_tests PROPERTIES
        ENABLE_EXPORTS ON OUTPUT_NAME hipkv-amd-tests RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

    add_executable(hipkv_simulator_tests EXCLUDE_FROM_ALL)
    hipkv_add_sources(hipkv_simulator_tests amd/simulator.c ${CMAKE_CURRENT_SOURCE_DIR}/amd/planted.hip)
    target_include_directories(hipkv_simulator_tests PRIVATE .)
    target_link_libraries(hipkv_simulator_tests PRIVATE hipkv_reference PkgConfig::criterion)
    set_target_properties(hipkv_simulator_tests PROPERTIES
        OUTPUT_NAME hipkv-simulator-tests RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
endif()

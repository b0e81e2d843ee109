# A C project that uses both libraries, and gets hipkv as FROM says.
cmake_minimum_required(VERSION 3.22)
project(user C)

get_filename_component(checkout ../.. ABSOLUTE)
if(FROM STREQUAL add_subdirectory)
    add_subdirectory(${checkout} hipkv)
elseif(FROM STREQUAL FetchContent)
    include(FetchContent)
    FetchContent_Declare(hipkv SOURCE_DIR ${checkout} BINARY_DIR ${PROJECT_BINARY_DIR}/hipkv)
    FetchContent_MakeAvailable(hipkv)
else()
    # A project that asks for the first release must accept every later one.
    find_package(hipkv 0.1 REQUIRED COMPONENTS static)
endif()

foreach(library hipkv static)
    add_executable(decode_${library} ${checkout}/docs/examples/decode.c)
    target_link_libraries(decode_${library} PRIVATE hipkv::${library})
endforeach()

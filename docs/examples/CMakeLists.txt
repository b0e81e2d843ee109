# cmake -S . -B /tmp/examples && cmake --build /tmp/examples
cmake_minimum_required(VERSION 3.22)
project(hipkv_examples C CXX)

find_package(hipkv 0.2 REQUIRED)

add_executable(decode decode.c)
target_link_libraries(decode PRIVATE hipkv::hipkv)

add_executable(copy_pages copy_pages.cpp)
target_compile_features(copy_pages PRIVATE cxx_std_17)
target_link_libraries(copy_pages PRIVATE hipkv::hipkv)

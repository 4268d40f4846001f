cmake_minimum_required(VERSION 3.13)
project(detect_video LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
# CANN's set_env.sh sets this variable, and so does `ge-emu exec`.
set(toolkit $ENV{ASCEND_TOOLKIT_HOME})

add_executable(detect_video main.cpp)
target_compile_definitions(detect_video PRIVATE ENABLE_DVPP_INTERFACE)
# With -g, a report of the virtual card has the line of the mistake.
target_compile_options(detect_video PRIVATE -O2 -g -Wall -Wextra)
target_include_directories(detect_video PRIVATE ${toolkit}/include)
target_link_directories(detect_video PRIVATE ${toolkit}/lib64)
target_link_libraries(detect_video PRIVATE ascendcl acl_dvpp pthread)

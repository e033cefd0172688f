cmake_minimum_required(VERSION 3.25)
project(deploy LANGUAGES CXX)

find_package(offgrid 0.2 REQUIRED)

# The package calls offgrid's ops by name. Linking the target keeps them in the program.
add_executable(deploy main.cpp)
target_link_libraries(deploy PRIVATE offgrid::offgrid offgrid::io)

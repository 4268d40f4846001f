# libascendcl.so and its headers. Python_EXECUTABLE comes from scikit-build-core.
set(table ${CMAKE_CURRENT_SOURCE_DIR}/../../ge_emu/compat/ascendcl)
file(GLOB table_files CONFIGURE_DEPENDS ${table}/interface/*.toml)
add_custom_command(OUTPUT stubs.c DEPENDS generate.py ${table}/table.py ${table_files} VERBATIM
  COMMAND ${Python_EXECUTABLE} -B ${CMAKE_CURRENT_SOURCE_DIR}/generate.py
    ${CMAKE_CURRENT_BINARY_DIR})

find_package(Threads REQUIRED)
add_library(ascendcl SHARED by_hand.c callers.c channel.c faults.c memory.c spawn.c stubs.c)
set_target_properties(ascendcl PROPERTIES C_STANDARD 11 C_VISIBILITY_PRESET hidden)
target_compile_definitions(ascendcl PRIVATE _GNU_SOURCE)
# The unwind tables let pthread_cancel, and a backtrace, through its frames.
target_compile_options(ascendcl PRIVATE -Wall -Wextra -fasynchronous-unwind-tables)
target_include_directories(ascendcl PRIVATE . ${CMAKE_CURRENT_BINARY_DIR}/include)
target_link_libraries(ascendcl PRIVATE Threads::Threads)
# nodelete: its signal handler and its threads' destructor must outlive a dlclose.
target_link_options(ascendcl PRIVATE -Wl,-z,nodelete)
install(TARGETS ascendcl LIBRARY DESTINATION ge_emu/lib)
install(DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/include DESTINATION ge_emu/lib)

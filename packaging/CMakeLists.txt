# All that `pip install` builds: the native libraries, and the descriptors of the .proto files.
cmake_minimum_required(VERSION 3.18)
project(ge_emu_package LANGUAGES C CXX)

add_subdirectory(../native native)
add_subdirectory(../native/ascendcl ascendcl)

# A descriptor set opens with every release of protobuf. Generated Python would need one as new as
# the protoc that wrote it. scikit-build-core sets Python_EXECUTABLE, which has grpcio-tools.
get_filename_component(schema_folder ../ge_emu/ascend_files/schemas ABSOLUTE)
file(GLOB schemas CONFIGURE_DEPENDS ${schema_folder}/*.proto)
add_custom_command(OUTPUT schemas.binpb DEPENDS ${schemas} VERBATIM
  COMMAND ${Python_EXECUTABLE} -m grpc_tools.protoc
    --proto_path=${schema_folder} --descriptor_set_out=schemas.binpb ${schemas})
add_custom_target(schemas ALL DEPENDS schemas.binpb)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/schemas.binpb DESTINATION ge_emu/lib COMPONENT schemas)

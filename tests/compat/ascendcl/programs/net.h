// The parts of a correct AscendCL program, for the others to put together.
#pragma once

#include <acl/acl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define OK(call)                                               \
  do {                                                         \
    aclError code = (call);                                    \
    if (code) {                                                \
      printf("line %d: %s gave %d\n", __LINE__, #call, code);  \
      exit(3);                                                 \
    }                                                          \
  } while (0)

enum { ROOM = 4096 };  // for a tensor with an open shape

typedef struct {
  uint32_t id;
  aclmdlDesc* desc;
  aclmdlDataset *inputs, *outputs;
} Net;

static inline void* device_block(size_t size) {
  void* block;
  OK(aclrtMalloc(&block, size, ACL_MEM_MALLOC_HUGE_FIRST));
  return block;
}

static inline void* address_in(const aclmdlDataset* dataset, size_t index) {
  return aclGetDataBufferAddr(aclmdlGetDatasetBuffer(dataset, index));
}

static inline void add_block(aclmdlDataset* dataset, size_t size) {
  size = size ? size : (size_t)ROOM;
  OK(aclmdlAddDatasetBuffer(dataset, aclCreateDataBuffer(device_block(size), size)));
}

static inline Net describe(uint32_t id) {
  Net net = {id, aclmdlCreateDesc(), aclmdlCreateDataset(), aclmdlCreateDataset()};
  OK(aclmdlGetDesc(net.desc, id));
  for (size_t i = 0; i < aclmdlGetNumInputs(net.desc); i++) {
    add_block(net.inputs, aclmdlGetInputSizeByIndex(net.desc, i));
  }
  for (size_t i = 0; i < aclmdlGetNumOutputs(net.desc); i++) {
    add_block(net.outputs, aclmdlGetOutputSizeByIndex(net.desc, i));
  }
  return net;
}

static inline Net load(const char* path) {
  uint32_t id;
  OK(aclmdlLoadFromFile(path, &id));
  return describe(id);
}

static inline void destroy(aclmdlDataset* dataset) {
  for (size_t i = 0; i < aclmdlGetDatasetNumBuffers(dataset); i++) {
    OK(aclrtFree(address_in(dataset, i)));
    OK(aclDestroyDataBuffer(aclmdlGetDatasetBuffer(dataset, i)));
  }
  OK(aclmdlDestroyDataset(dataset));
}

static inline void unload(Net net) {
  destroy(net.inputs);
  destroy(net.outputs);
  OK(aclmdlDestroyDesc(net.desc));
  OK(aclmdlUnload(net.id));
}

static inline size_t read_file(const char* path, void* data, size_t room) {
  FILE* file = fopen(path, "rb");
  size_t size = fread(data, 1, room, file);
  fclose(file);
  return size;
}

static inline aclrtContext start(void) {
  aclrtContext context;
  OK(aclInit(NULL));
  OK(aclrtSetDevice(0));
  OK(aclrtGetCurrentContext(&context));
  return context;
}

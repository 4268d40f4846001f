// A frame as most C programs write it, for card_from_c.py to time.
#include <acl/acl.h>
#include <stdlib.h>

#define CHECK(call) \
  if (call) abort()

static uint32_t model;

void start(void) {
  CHECK(aclInit(NULL));
  CHECK(aclrtSetDevice(0));
}

void load(const char* path) { CHECK(aclmdlLoadFromFile(path, &model)); }

void unload(void) { CHECK(aclmdlUnload(model)); }

aclmdlDataset* create(size_t size) {
  void* block;
  aclmdlDataset* dataset = aclmdlCreateDataset();
  CHECK(aclrtMalloc(&block, size, ACL_MEM_MALLOC_HUGE_FIRST));
  CHECK(aclmdlAddDatasetBuffer(dataset, aclCreateDataBuffer(block, size)));
  return dataset;
}

static void* block_of(aclmdlDataset* dataset) {
  return aclGetDataBufferAddr(aclmdlGetDatasetBuffer(dataset, 0));
}

void destroy(aclmdlDataset* dataset) {
  CHECK(aclrtFree(block_of(dataset)));
  CHECK(aclDestroyDataBuffer(aclmdlGetDatasetBuffer(dataset, 0)));
  CHECK(aclmdlDestroyDataset(dataset));
}

void execute(aclmdlDataset* in, aclmdlDataset* out, void* x, size_t x_size, void* y, size_t y_size) {
  CHECK(aclrtMemcpy(block_of(in), x_size, x, x_size, ACL_MEMCPY_HOST_TO_DEVICE));
  CHECK(aclmdlExecute(model, in, out));
  CHECK(aclrtMemcpy(y, y_size, block_of(out), y_size, ACL_MEMCPY_DEVICE_TO_HOST));
}

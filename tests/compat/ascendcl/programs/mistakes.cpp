// Each line that ends in a remark is a mistake. The remark has the code that the call gives, and
// words of its one report. No other line may get a report.
#define ENABLE_DVPP_INTERFACE
#include <acl/ops/acl_dvpp.h>
#include <sys/mman.h>

#include "net.h"

#define WRONG(call) printf("%d %ld\n", __LINE__, (long)(call))
#define HOST_TO_DEVICE ACL_MEMCPY_HOST_TO_DEVICE
#define DEVICE_TO_HOST ACL_MEMCPY_DEVICE_TO_HOST

static float x[480];
static void* const wild = (void*)0x1230;

static void* without_a_context(void*) {
  void* block;
  WRONG(aclrtMallocHost(&block, 8));  // 107002 call aclrtSetCurrentContext in it first
  return nullptr;
}

static void pointers() {
  char* pages = (char*)mmap(nullptr, 1 << 17, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  char* no_access = pages + (1 << 16);
  mprotect(no_access, 1 << 16, PROT_NONE);
  void* block = device_block(1 << 22);
  uint32_t id;
  OK(aclrtMemset(block, 64, 0, 64));
  WRONG(aclrtMemcpy(block, 64, wild, 64, HOST_TO_DEVICE));  // 107000 64 bytes at 0x1230, is not
  WRONG(aclrtMemcpy(block, 64, no_access - 8, 64, HOST_TO_DEVICE));  // 107000 is not this program's
  WRONG(aclrtMemcpy(pages, 64, block, 64, DEVICE_TO_HOST));  // 107000 cannot write the 64 bytes
  WRONG(aclrtMemcpy(block, -1, x, -1, HOST_TO_DEVICE));      // 107000 is not this program's
  WRONG(aclrtMallocHost(nullptr, 8));                        // 100000 the argument 'address' is null
  WRONG(aclrtMallocHost((void**)wild, 8));                   // 107000 is not this program's
  WRONG(aclrtGetDeviceCount((uint32_t*)block));              // 100000 'count' is device memory
  WRONG(aclmdlLoadFromFile(nullptr, &id));                   // 100000 the argument 'path' is null
  WRONG(aclmdlLoadFromFile(no_access, &id));                 // 100000 is no string
  WRONG(aclmdlLoadFromFile("none.om", &id));                 // 145002 none.om
  WRONG(aclmdlLoadFromMem(x, 1ul << 50, &id));               // 107000 is not this program's
  WRONG(aclCreateTensorDesc(ACL_FLOAT, -3, nullptr, ACL_FORMAT_ND));  // 0 cannot have -3 elements
  WRONG(aclmdlGetNumInputs((aclmdlDesc*)x));                 // 0 was destroyed, or never created
  WRONG(aclrtLaunchCallback(nullptr, x, ACL_CALLBACK_BLOCK, nullptr));  // 100000 'callback' is null
  WRONG(aclrtSetGroup(0));                                   // 200001 aclrtSetGroup: ge-emu's virtual card does not model
  WRONG(acldvppCreateHist());                                // 0 does not model
  OK(aclrtFree(block));
}

static void blocks() {
  void *block = device_block(100), *pinned;
  WRONG(aclrtMemcpy(x, 100, block, 100, DEVICE_TO_HOST));  // 0 nothing has written the 100-byte block
  WRONG(aclrtMemcpy(block, 104, x, 104, HOST_TO_DEVICE));  // 0 reaches 4 bytes past the end
  WRONG(aclrtFreeHost(block));                             // 107000 must be freed by aclrtFree
  OK(aclrtFree(block));
  WRONG(aclrtFree(block));  // 107000 was freed already, by aclrtFree at mistakes.cpp:
  WRONG(aclrtMallocHost(&pinned, 24));  // 0 1 block, 24 bytes in all, was never freed
  OK(aclrtMallocHost(&pinned, 8));
  WRONG(aclrtFreeHost(pinned));  // 0 the CPU read or wrote the 8-byte block from aclrtMallocHost
  *(volatile char*)pinned;
}

static void streams() {
  Net net = load("m.om");
  void *input = address_in(net.inputs, 0), *pinned;
  OK(aclrtMallocHost(&pinned, sizeof x));
  memset(pinned, 0, sizeof x);
  WRONG(aclrtMemcpyAsync(input, sizeof x, pinned, sizeof x, HOST_TO_DEVICE, nullptr));  // 0 the source was changed before
  OK(aclmdlExecuteAsync(net.id, net.inputs, net.outputs, nullptr));
  *(float*)pinned = 1;
  WRONG(aclrtMemcpy(x, 8, address_in(net.outputs, 0), 8, DEVICE_TO_HOST));  // 0 aclmdlExecuteAsync at mistakes.cpp:
  OK(aclrtSynchronizeStream(nullptr));
  OK(aclUpdateDataBuffer(aclmdlGetDatasetBuffer(net.inputs, 0), x, sizeof x));
  WRONG(aclmdlExecute(net.id, net.inputs, net.outputs));  // 500002 input 'x' is host memory
  OK(aclUpdateDataBuffer(aclmdlGetDatasetBuffer(net.inputs, 0), input, sizeof x));
  WRONG(aclmdlSetDynamicBatchSize(net.id, net.inputs, 0, 2));  // 100000 it has no gears
  OK(aclrtFreeHost(pinned));
  unload(net);

  pthread_t thread;
  pthread_create(&thread, nullptr, without_a_context, nullptr);
  pthread_join(thread, nullptr);
  OK(aclrtSubscribeReport(pthread_self(), nullptr));
  WRONG(aclrtLaunchCallback(free, nullptr, ACL_CALLBACK_BLOCK, nullptr));  // 0 is the one that waits
  aclrtSynchronizeStream(nullptr);
}

static void pictures() {
  acldvppChannelDesc* channel = acldvppCreateChannelDesc();
  acldvppPicDesc* picture = acldvppCreatePicDesc();
  void* block = device_block(4096);
  uint32_t width, height;
  OK(acldvppSetPicDescData(picture, block));
  WRONG(acldvppJpegGetImageInfo(block, 4096, &width, &height, nullptr));  // 100000 the JPEG is device memory
  WRONG(acldvppJpegDecodeAsync(channel, block, 4096, picture, nullptr));  // 100000 call acldvppCreateChannel first
  OK(aclrtFree(block));
}

int main() {
  start();
  pointers();
  blocks();
  streams();
  pictures();
}

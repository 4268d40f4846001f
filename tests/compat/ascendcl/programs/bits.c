// Runs the model in each folder that is named: once from memory, and then from four threads with
// callbacks. Each run's outputs go into a file of their own. The folder's name is the kind of model.
#include <unistd.h>

#include "net.h"

static const char* kind;
static aclrtContext context;
static aclrtRunMode mode;

static void set_aipp(Net* net, int batch) {
  aclmdlAIPP* aipp = aclmdlCreateAIPP(batch);
  OK(aclmdlSetAIPPInputFormat(aipp, ACL_YUV420SP_U8));
  OK(aclmdlSetAIPPSrcImageSize(aipp, 12, 10));
  OK(aclmdlSetAIPPCscParams(aipp, 1, 256, 0, 359, 256, -88, -183, 256, 454, 0, 0, 0, 0, 0, 128, 128));
  for (int sample = 0; sample < batch; sample++) {
    OK(aclmdlSetAIPPCropParams(aipp, 1, 2, 4, 9, 6, sample));
    OK(aclmdlSetAIPPPaddingParams(aipp, 1, 2, 0, 0, 1, sample));
    OK(aclmdlSetAIPPDtcPixelMean(aipp, 0, 99, 0, 0, sample));
    OK(aclmdlSetAIPPDtcPixelMin(aipp, 23.675f, 0, 0, 0, sample));
    OK(aclmdlSetAIPPPixelVarReci(aipp, 0.0171f, 1, 1, 1, sample));
  }
  aclmdlInputAippType type;
  size_t index;
  OK(aclmdlGetAippType(net->id, 0, &type, &index));
  OK(aclmdlSetInputAIPP(net->id, net->inputs, index, aipp));
  OK(aclmdlDestroyAIPP(aipp));
}

// Each gear is chosen from those that the model's desc lists.
static void choose_shape(Net* net) {
  size_t index = 0;
  aclmdlGetInputIndexByName(net->desc, ACL_DYNAMIC_TENSOR_NAME, &index);
  if (strstr(kind, "dynamic AIPP")) set_aipp(net, index ? 4 : 2);
  if (!strcmp(kind, "batch") || strstr(kind, "in gears")) {
    aclmdlBatch batches;
    OK(aclmdlGetDynamicBatch(net->desc, &batches));
    OK(aclmdlSetDynamicBatchSize(net->id, net->inputs, index, batches.batch[1]));
  } else if (!strcmp(kind, "size")) {
    aclmdlHW sizes;
    OK(aclmdlGetDynamicHW(net->desc, -1, &sizes));
    OK(aclmdlSetDynamicHWSize(net->id, net->inputs, index, sizes.hw[0][0], sizes.hw[0][1]));
  } else if (!strcmp(kind, "dims")) {
    size_t count;
    aclmdlIODims gears[2];
    OK(aclmdlGetInputDynamicGearCount(net->desc, -1, &count));
    OK(aclmdlGetInputDynamicDims(net->desc, -1, gears, count));
    OK(aclmdlSetInputDynamicDims(net->id, net->inputs, index, &gears[gears[1].dims[0] == 3]));
  } else if (!strcmp(kind, "range")) {
    int64_t dims[] = {3, 3, 8, 5};
    aclTensorDesc* desc = aclCreateTensorDesc(ACL_FLOAT, 4, dims, ACL_FORMAT_NCHW);
    OK(aclmdlSetDatasetTensorDesc(net->inputs, desc, 0));
    aclDestroyTensorDesc(desc);
  }
}

static void feed(Net* net) {
  char data[ROOM];
  size_t size = read_file("x", data, sizeof data);
  if (mode == ACL_DEVICE) {
    memcpy(address_in(net->inputs, 0), data, size);
  } else {
    OK(aclrtMemcpy(address_in(net->inputs, 0), size, data, size, ACL_MEMCPY_HOST_TO_DEVICE));
  }
  choose_shape(net);
}

static size_t output_size(Net* net, size_t index) {
  aclTensorDesc* desc = aclmdlGetDatasetTensorDesc(net->outputs, index);
  if (desc) return aclGetTensorDescSize(desc);
  aclmdlIODims dims;
  OK(aclmdlGetCurOutputDims(net->desc, index, &dims));
  size_t size = aclDataTypeSize(aclmdlGetOutputDataType(net->desc, index));
  for (size_t axis = 0; axis < dims.dimCount; axis++) size *= dims.dims[axis];
  return size;
}

static void save(Net* net) {
  char name[] = "y-XXXXXX", data[2 * ROOM];
  int file = mkstemp(name);
  for (size_t i = 0; i < aclmdlGetNumOutputs(net->desc); i++) {
    size_t size = output_size(net, i);
    void* result = address_in(net->outputs, i);
    if (mode == ACL_HOST) {
      OK(aclrtMemcpy(data, sizeof data, result, size, ACL_MEMCPY_DEVICE_TO_HOST));
      result = data;
    }
    if (write(file, result, size) != (ssize_t)size) exit(4);
  }
  close(file);
}

// Only the card orders a worker and its listener, so a sanitizer sees whether it does.
typedef struct {
  Net net;
  int runs_left;
} Work;

static void on_run(void* argument) {
  Work* work = argument;
  save(&work->net);
  work->runs_left--;
}

static void* listen_for_callbacks(void* argument) {
  Work* work = argument;
  OK(aclrtSetCurrentContext(context));
  while (work->runs_left) aclrtProcessReport(20);
  return NULL;
}

static void* run_on_a_stream(void* unused) {
  Work work = {.runs_left = 2};
  aclrtStream stream;
  pthread_t listener;
  OK(aclrtSetCurrentContext(context));
  OK(aclrtCreateStream(&stream));
  pthread_create(&listener, NULL, listen_for_callbacks, &work);
  OK(aclrtSubscribeReport(listener, stream));
  work.net = load("m.om");
  feed(&work.net);
  for (int run = 0; run < 2; run++) {
    OK(aclmdlExecuteAsync(work.net.id, work.net.inputs, work.net.outputs, stream));
    OK(aclrtLaunchCallback(on_run, &work, ACL_CALLBACK_BLOCK, stream));
  }
  OK(aclrtSynchronizeStream(stream));
  if (work.runs_left) exit(5);
  OK(aclrtUnSubscribeReport(listener, stream));
  pthread_join(listener, NULL);
  OK(aclrtDestroyStream(stream));
  unload(work.net);
  return unused;
}

static void run_from_memory(void) {
  static char file[1 << 20];
  uint32_t id;
  OK(aclmdlLoadFromMem(file, read_file("m.om", file, sizeof file), &id));
  Net net = describe(id);
  feed(&net);
  OK(aclmdlExecute(net.id, net.inputs, net.outputs));
  save(&net);
  unload(net);
}

int main(int count, char** folders) {
  context = start();
  OK(aclrtGetRunMode(&mode));
  for (int i = 1; i < count; i++) {
    kind = folders[i];
    if (chdir(kind)) return 6;
    run_from_memory();
    pthread_t workers[4];
    for (int n = 0; n < 4; n++) pthread_create(&workers[n], NULL, run_on_a_stream, NULL);
    for (int n = 0; n < 4; n++) pthread_join(workers[n], NULL);
    if (chdir("..")) return 6;
  }
  printf("%s %s\n", aclrtGetSocName(), mode == ACL_HOST ? "host" : "device");
  OK(aclrtResetDevice(0));
  OK(aclFinalize());
}

// Decodes the packets in the files 0, 1, ... so many times over, and encodes each picture again.
// It prints the number of each picture's send, and writes the pictures and the new stream.
//     video PACKETS ROUNDS
#define ENABLE_DVPP_INTERFACE
#include <acl/ops/acl_dvpp.h>

#include <atomic>
#include <string>
#include <thread>

#include "net.h"

const uint32_t WIDTH = 136, HEIGHT = 128, STRIDE = 144, BYTES = STRIDE * HEIGHT * 3 / 2;
static aclvencChannelDesc* encoder;
static aclvencFrameConfig* config;
static FILE *pictures, *stream;

static void append(FILE* file, void* block, size_t size) {
  std::string data(size, 0);
  OK(aclrtMemcpy(&data[0], size, block, size, ACL_MEMCPY_DEVICE_TO_HOST));
  fwrite(data.data(), 1, size, file);
}

static void on_encoded(acldvppPicDesc* picture, acldvppStreamDesc* packet, void*) {
  append(stream, acldvppGetStreamDescData(packet), acldvppGetStreamDescSize(packet));
  OK(acldvppFree(acldvppGetPicDescData(picture)));
  OK(acldvppDestroyPicDesc(picture));
}

static void on_decoded(acldvppStreamDesc* packet, acldvppPicDesc* picture, void* number) {
  printf("%d\n", *(int*)number);
  delete (int*)number;
  OK(acldvppGetPicDescRetCode(picture));
  append(pictures, acldvppGetPicDescData(picture), acldvppGetPicDescSize(picture));
  OK(acldvppFree(acldvppGetStreamDescData(packet)));
  OK(acldvppDestroyStreamDesc(packet));
  OK(aclvencSendFrame(encoder, picture, nullptr, config, nullptr));
}

static void send(aclvdecChannelDesc* decoder, int number) {
  static char data[1 << 16];
  size_t size = read_file(std::to_string(number).c_str(), data, sizeof data);
  void *coded, *pixels;
  OK(acldvppMalloc(&coded, size));
  OK(acldvppMalloc(&pixels, BYTES));
  OK(aclrtMemcpy(coded, size, data, size, ACL_MEMCPY_HOST_TO_DEVICE));
  acldvppStreamDesc* packet = acldvppCreateStreamDesc();
  acldvppPicDesc* picture = acldvppCreatePicDesc();
  OK(acldvppSetStreamDescData(packet, coded));
  OK(acldvppSetStreamDescSize(packet, size));
  OK(acldvppSetPicDescData(picture, pixels));
  OK(acldvppSetPicDescSize(picture, BYTES));
  OK(aclvdecSendFrame(decoder, packet, picture, nullptr, new int(number)));
}

static void create_encoder(pthread_t thread) {
  aclvencCallback callback = on_encoded, kept = nullptr;
  size_t size = 0;
  encoder = aclvencCreateChannelDesc();
  config = aclvencCreateFrameConfig();
  OK(aclvencSetChannelDescParam(encoder, ACL_VENC_THREAD_ID_UINT64, 8, &thread));
  OK(aclvencSetChannelDescParam(encoder, ACL_VENC_CALLBACK_PTR, 8, &callback));
  OK(aclvencSetChannelDescParam(encoder, ACL_VENC_PIC_WIDTH_UINT32, 4, &WIDTH));
  OK(aclvencGetChannelDescParam(encoder, ACL_VENC_CALLBACK_PTR, 8, &size, &kept));
  OK(kept != callback || size != 8 || aclvencGetChannelDescCallback(encoder) != callback);
  OK(aclvencSetChannelDescPicHeight(encoder, HEIGHT));
  OK(aclvencSetChannelDescPicFormat(encoder, PIXEL_FORMAT_YUV_SEMIPLANAR_420));
  OK(aclvencSetChannelDescEnType(encoder, H264_MAIN_LEVEL));
  OK(aclvencCreateChannel(encoder));
}

int main(int, char** arguments) {
  aclrtContext context = start();
  pictures = fopen("pictures", "wb");
  stream = fopen("stream", "wb");
  std::atomic<bool> is_done(false);
  auto listen = [&] {
    OK(aclrtSetCurrentContext(context));
    while (!is_done) aclrtProcessReport(20);
  };
  std::thread decoding(listen), encoding(listen);
  create_encoder(encoding.native_handle());
  aclvdecChannelDesc* decoder = aclvdecCreateChannelDesc();
  OK(aclvdecSetChannelDescThreadId(decoder, decoding.native_handle()));
  OK(aclvdecSetChannelDescCallback(decoder, on_decoded));
  OK(aclvdecSetChannelDescEnType(decoder, H264_HIGH_LEVEL));
  OK(aclvdecCreateChannel(decoder));
  int count = atoi(arguments[1]);
  for (int sent = 0; sent < count * atoi(arguments[2]); sent++) send(decoder, sent % count);
  OK(aclvdecDestroyChannel(decoder));
  OK(aclvencDestroyChannel(encoder));
  is_done = true;
  decoding.join();
  encoding.join();
}

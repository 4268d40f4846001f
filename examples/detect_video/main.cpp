// Prints the boxes that a YOLOv8 detector finds in each frame of a video.
//     detect_video MODEL.om VIDEO.h264
// VDEC decodes a frame and scales it to the model's size, and AIPP turns that into RGB. A box's
// edges are fractions of the frame's width and height.
#include <acl/acl.h>
#include <acl/ops/acl_dvpp.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <string>
#include <thread>

#include "annex_b.h"
#include "boxes.h"

#define CHECK(call)                                               \
  if (aclError code = (call)) {                                   \
    std::fprintf(stderr, "%s failed with %d\n", #call, code);     \
    std::exit(1);                                                 \
  }

constexpr uint32_t kSide = 640;
constexpr uint32_t kPictureBytes = kSide * kSide * 3 / 2;

// A board has one memory. A PCIe card has its own, so there a copy has a direction.
aclrtMemcpyKind direction(aclrtMemcpyKind on_a_card) {
  aclrtRunMode mode;
  CHECK(aclrtGetRunMode(&mode));
  return mode == ACL_HOST ? on_a_card : ACL_MEMCPY_DEVICE_TO_DEVICE;
}

class Detector {
 public:
  explicit Detector(const char* path) {
    CHECK(aclmdlLoadFromFile(path, &model_));
    aclmdlDesc* desc = aclmdlCreateDesc();
    aclmdlIODims dims;
    CHECK(aclmdlGetDesc(desc, model_));
    CHECK(aclmdlGetOutputDims(desc, 0, &dims));
    columns_ = dims.dims[dims.dimCount - 1];
    head_bytes_ = aclmdlGetOutputSizeByIndex(desc, 0);
    CHECK(aclmdlDestroyDesc(desc));
    CHECK(aclrtMalloc(&head_, head_bytes_, ACL_MEM_MALLOC_HUGE_FIRST));
    CHECK(aclUpdateDataBuffer(output_, head_, head_bytes_));
    CHECK(aclmdlAddDatasetBuffer(inputs_, input_));
    CHECK(aclmdlAddDatasetBuffer(outputs_, output_));
  }

  ~Detector() {
    aclmdlDestroyDataset(inputs_);
    aclmdlDestroyDataset(outputs_);
    aclDestroyDataBuffer(input_);
    aclDestroyDataBuffer(output_);
    aclrtFree(head_);
    aclmdlUnload(model_);
  }

  void print_boxes(void* picture) {
    std::vector<float> head(head_bytes_ / sizeof(float));
    CHECK(aclUpdateDataBuffer(input_, picture, kPictureBytes));
    CHECK(aclmdlExecute(model_, inputs_, outputs_));
    CHECK(aclrtMemcpy(head.data(), head_bytes_, head_, head_bytes_,
                      direction(ACL_MEMCPY_DEVICE_TO_HOST)));
    for (const Box& box : boxes_in(head, columns_)) {
      std::printf("frame %d: class %d, score %.2f, at %.3f %.3f %.3f %.3f\n", frame_, box.label,
                  box.score, box.left / kSide, box.top / kSide, box.right / kSide,
                  box.bottom / kSide);
    }
    frame_++;
  }

 private:
  uint32_t model_;
  size_t columns_, head_bytes_;
  void* head_;
  aclDataBuffer* input_ = aclCreateDataBuffer(nullptr, 0);
  aclDataBuffer* output_ = aclCreateDataBuffer(nullptr, 0);
  aclmdlDataset* inputs_ = aclmdlCreateDataset();
  aclmdlDataset* outputs_ = aclmdlCreateDataset();
  int frame_ = 0;
};

// It runs on the listening thread, in the order of display, and frees what `send` allocated.
void on_frame(acldvppStreamDesc* packet, acldvppPicDesc* picture, void* detector) {
  if (acldvppGetPicDescRetCode(picture) == 0) {
    static_cast<Detector*>(detector)->print_boxes(acldvppGetPicDescData(picture));
  }
  CHECK(acldvppFree(acldvppGetPicDescData(picture)));
  CHECK(acldvppDestroyPicDesc(picture));
  CHECK(acldvppFree(acldvppGetStreamDescData(packet)));
  CHECK(acldvppDestroyStreamDesc(packet));
}

void send(aclvdecChannelDesc* decoder, std::string_view frame, Detector* detector) {
  void *coded, *pixels;
  CHECK(acldvppMalloc(&coded, frame.size()));
  CHECK(aclrtMemcpy(coded, frame.size(), frame.data(), frame.size(),
                    direction(ACL_MEMCPY_HOST_TO_DEVICE)));
  acldvppStreamDesc* packet = acldvppCreateStreamDesc();
  CHECK(acldvppSetStreamDescData(packet, coded));
  CHECK(acldvppSetStreamDescSize(packet, frame.size()));

  CHECK(acldvppMalloc(&pixels, kPictureBytes));
  acldvppPicDesc* picture = acldvppCreatePicDesc();
  CHECK(acldvppSetPicDescData(picture, pixels));
  CHECK(acldvppSetPicDescSize(picture, kPictureBytes));
  CHECK(acldvppSetPicDescFormat(picture, PIXEL_FORMAT_YUV_SEMIPLANAR_420));
  CHECK(acldvppSetPicDescWidth(picture, kSide));
  CHECK(acldvppSetPicDescHeight(picture, kSide));
  CHECK(acldvppSetPicDescWidthStride(picture, kSide));
  CHECK(acldvppSetPicDescHeightStride(picture, kSide));
  CHECK(aclvdecSendFrame(decoder, packet, picture, nullptr, detector));
}

void detect(const char* model, std::string_view video) {
  Detector detector(model);
  aclrtContext context;
  CHECK(aclrtGetCurrentContext(&context));
  std::atomic<bool> is_done = false;
  std::thread listener([&] {
    CHECK(aclrtSetCurrentContext(context));
    while (!is_done) aclrtProcessReport(100);
  });

  aclvdecChannelDesc* decoder = aclvdecCreateChannelDesc();
  CHECK(aclvdecSetChannelDescChannelId(decoder, 0));
  CHECK(aclvdecSetChannelDescThreadId(decoder, listener.native_handle()));
  CHECK(aclvdecSetChannelDescCallback(decoder, on_frame));
  CHECK(aclvdecSetChannelDescEnType(decoder, H264_HIGH_LEVEL));
  CHECK(aclvdecSetChannelDescOutPicFormat(decoder, PIXEL_FORMAT_YUV_SEMIPLANAR_420));
  CHECK(aclvdecCreateChannel(decoder));
  for (std::string_view frame : frames_of(video)) send(decoder, frame, &detector);
  CHECK(aclvdecDestroyChannel(decoder));  // it waits for the last callbacks
  CHECK(aclvdecDestroyChannelDesc(decoder));
  is_done = true;
  listener.join();
}

int main(int count, char** arguments) {
  std::ifstream file(count == 3 ? arguments[2] : "", std::ios::binary);
  if (!file) {
    std::fprintf(stderr, "usage: detect_video MODEL.om VIDEO.h264\n");
    return 2;
  }
  CHECK(aclInit(nullptr));
  CHECK(aclrtSetDevice(0));
  detect(arguments[1], std::string(std::istreambuf_iterator<char>(file), {}));
  CHECK(aclrtResetDevice(0));
  CHECK(aclFinalize());
}

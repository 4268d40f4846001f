// The part of onnxruntime's C API that the library uses. The Python wheel has no headers, and the
// function table only ever grows, so each function is declared by its position in the table.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ge::ort {

constexpr std::uint32_t kApiVersion = 17;  // the first with KernelContext_ParallelFor

struct Status;
struct Value;
struct ShapeInfo;
struct KernelInfo;
struct KernelContext;
struct Domain;
struct SessionOptions;
struct CustomOp;

using Table = void (*const*)();

struct ApiBase {
  Table (*get_api)(std::uint32_t version);
};

inline Table table;

template <int Position, class Result, class... Arguments>
struct Slot {
  Result operator()(Arguments... arguments) const {
    return reinterpret_cast<Result (*)(Arguments...)>(table[Position])(arguments...);
  }
};

using std::int64_t, std::size_t;

constexpr Slot<0, Status*, int, const char*> CreateStatus;
constexpr Slot<2, const char*, const Status*> GetErrorMessage;
constexpr Slot<26, Status*, const char*, Domain**> CreateCustomOpDomain;
constexpr Slot<27, Status*, Domain*, const CustomOp*> CustomOpDomain_Add;
constexpr Slot<28, Status*, SessionOptions*, Domain*> AddCustomOpDomain;
constexpr Slot<51, Status*, const Value*, void**> GetTensorMutableData;
constexpr Slot<60, Status*, const ShapeInfo*, int*> GetTensorElementType;
constexpr Slot<61, Status*, const ShapeInfo*, size_t*> GetDimensionsCount;
constexpr Slot<62, Status*, const ShapeInfo*, int64_t*, size_t> GetDimensions;
constexpr Slot<65, Status*, const Value*, ShapeInfo**> GetTensorTypeAndShape;
constexpr Slot<85, Status*, const KernelInfo*, const char*, float*> KernelInfoGetAttribute_float;
constexpr Slot<86, Status*, const KernelInfo*, const char*, int64_t*> KernelInfoGetAttribute_int64;
constexpr Slot<87, Status*, const KernelInfo*, const char*, char*, size_t*>
    KernelInfoGetAttribute_string;
constexpr Slot<88, Status*, const KernelContext*, size_t*> KernelContext_GetInputCount;
constexpr Slot<90, Status*, const KernelContext*, size_t, const Value**> KernelContext_GetInput;
constexpr Slot<91, Status*, KernelContext*, size_t, const int64_t*, size_t, Value**>
    KernelContext_GetOutput;
constexpr Slot<93, void, Status*> ReleaseStatus;
constexpr Slot<99, void, ShapeInfo*> ReleaseTensorTypeAndShapeInfo;
constexpr Slot<163, Status*, const KernelInfo*, const char*, int64_t*, size_t*>
    KernelInfoGetAttributeArray_int64;
constexpr Slot<274, Status*, const KernelContext*, void (*)(void*, size_t), size_t, size_t, void*>
    KernelContext_ParallelFor;

constexpr int kFail = 1, kRequired = 0, kVariadic = 2, kDefaultMemory = 0;

// OrtCustomOp, as far as version 17 goes.
struct CustomOp {
  std::uint32_t version;
  void* create_kernel_v1;
  const char* (*name)(const CustomOp*);
  const char* (*execution_provider)(const CustomOp*);
  int (*input_type)(const CustomOp*, size_t);
  size_t (*input_count)(const CustomOp*);
  int (*output_type)(const CustomOp*, size_t);
  size_t (*output_count)(const CustomOp*);
  void* compute_v1;
  void (*destroy_kernel)(void*);
  int (*input_characteristic)(const CustomOp*, size_t);
  int (*output_characteristic)(const CustomOp*, size_t);
  int (*input_memory_type)(const CustomOp*, size_t);
  int (*least_inputs)(const CustomOp*);
  int (*inputs_homogeneous)(const CustomOp*);
  int (*least_outputs)(const CustomOp*);
  int (*outputs_homogeneous)(const CustomOp*);
  Status* (*create_kernel)(const CustomOp*, Table, const KernelInfo*, void**);
  Status* (*compute)(void*, KernelContext*);
  void* infer_output_shape;
  int (*start_version)(const CustomOp*);
  int (*end_version)(const CustomOp*);
};

}  // namespace ge::ort

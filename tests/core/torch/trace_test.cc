#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <malloc.h>

#include <string>
#include <thread>
#include <vector>

#include "absl/log/check.h"
#include "core/torch/fake_runner.h"
#include "tests/core/sketch.h"

namespace meshplan {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;
using ::testing::UnorderedElementsAre;
using enum DeviceType;

Trace TraceOf(const Sketch& sketch, DeviceType device = kCpu) {
  absl::StatusOr<Trace> trace = MakeFakeRunner(device)->TraceGraph(sketch.graph);
  CHECK_OK(trace);
  return *std::move(trace);
}

std::string ErrorOf(const Sketch& sketch) {
  const absl::Status status = MakeFakeRunner(kCpu)->TraceGraph(sketch.graph).status();
  EXPECT_EQ(status.code(), absl::StatusCode::kInvalidArgument);
  EXPECT_THAT(status.message(), Not(HasSubstr("\n")));
  return std::string(status.message());
}

std::vector<int64_t> SavedBytes(const Sketch& sketch, DeviceType device) {
  const Trace trace = TraceOf(sketch, device);
  std::vector<int64_t> bytes;
  for (StorageId id : trace.nodes.back().saved) bytes.push_back(trace.storage_bytes[id]);
  return bytes;
}

int64_t FlopOf(const Work& work, Kernel::Kind kind) {
  int64_t flop = 0;
  for (const Kernel& kernel : work.kernels) flop += kernel.kind == kind ? kernel.flop : 0;
  return flop;
}

Sketch Linear() {
  Sketch s;
  s.Op("linear", {s.Activation({8, 16}), s.Weight({32, 16})});
  return s;
}

Sketch Attention(DType dtype, int64_t heads, int64_t kv_heads, double dropout = 0) {
  Sketch s;
  s.Op("scaled_dot_product_attention", {s.Activation({1, heads, 64, 64}, dtype),
                                        s.Activation({1, kv_heads, 64, 64}, dtype),
                                        s.Activation({1, kv_heads, 64, 64}, dtype),
                                        {"dropout_p", dropout},
                                        {"is_causal", true},
                                        {"enable_gqa", heads != kv_heads}});
  return s;
}

TEST(TraceTest, LinearIsOneProductForwardAndTwoBackward) {
  for (DeviceType device : {kCpu, kCuda}) {
    const Trace trace = TraceOf(Linear(), device);
    const NodeTrace& node = trace.nodes[0];
    EXPECT_EQ(trace.values[2].type, (TensorType{DType::kFloat32, {8, 32}, {32, 1}}));
    EXPECT_THAT(node.saved, UnorderedElementsAre(trace.values[0].storage, trace.values[1].storage));
    ASSERT_EQ(node.forward.kernels.size(), 1);
    const Kernel& product = node.forward.kernels[0];
    EXPECT_EQ(product.flop, 2 * 8 * 16 * 32);
    EXPECT_EQ(product.depth, 16);
    EXPECT_EQ(product.outputs, 8 * 32);
    EXPECT_EQ(product.bytes, 4 * (8 * 16 + 32 * 16 + 8 * 32));
    EXPECT_EQ(FlopOf(node.backward, Kernel::kMatmul), 2 * product.flop);
    EXPECT_EQ(node.backward_bytes, product.bytes);  // A gradient for each of the three tensors.
    EXPECT_EQ(trace.peak_bytes, 2 * product.bytes);
  }
}

TEST(TraceTest, ArgumentsAreNamedAndComplete) {
  Sketch s;
  const Value x = s.Data({1, 3, 8, 8}), w = s.Weight({4, 3, 3, 3});
  s.Op("conv2d", {x, w, {"stride", 2}});
  s.Op("contiguous", {x});
  const Trace trace = TraceOf(s);
  const std::vector<Arg> expected = {{"input", x},
                                     {"weight", w},
                                     {"bias", kNone},
                                     {"stride", List({2, 2})},
                                     {"padding", List({0, 0})},
                                     {"dilation", List({1, 1})},
                                     {"groups", 1}};
  EXPECT_TRUE(trace.nodes[0].args == std::vector<Argument>(expected.begin(), expected.end()));
  EXPECT_TRUE(trace.nodes[1].args[1] == Arg("memory_format", Argument::MemoryFormat::kContiguous));
}

TEST(TraceTest, AnInputsStorageIsJustLargeEnough) {
  Sketch s;
  s.Op("add.Tensor", {s.Add(InputKind::kUser, {DType::kFloat32, {4, 8}, {0, 1}}, true),
                      s.Add(InputKind::kUser, {DType::kFloat32, {4, 8}, {24, 1}}, true)});
  EXPECT_THAT(TraceOf(s).storage_bytes, ElementsAre(4 * 8, 4 * (3 * 24 + 8), 4 * 4 * 8));
}

TEST(TraceTest, ViewsAndNoOpsShareTheStorageAndRunNoKernel) {
  Sketch s;
  const Value x = s.Op("to.dtype", {s.Activation({4, 8}), DType::kFloat32});
  s.Op("split.Tensor", {s.Op("t", {s.Op("dropout", {x, 0.5, false})}), 4}, 2);
  const Trace trace = TraceOf(s);
  EXPECT_EQ(trace.storage_bytes.size(), 1);
  for (const NodeTrace& node : trace.nodes) {
    EXPECT_THAT(node.forward.kernels, IsEmpty());
    EXPECT_FALSE(node.is_random);
  }
}

TEST(TraceTest, ValuesAreFreedAfterTheirLastReader) {
  Sketch s;
  Value x = s.Data({256});
  for (int i = 0; i < 10; ++i) x = s.Op("neg", {x});
  EXPECT_EQ(TraceOf(s).peak_bytes, 3 * 1024);
}

TEST(TraceTest, FactoriesAllocateNothingReal) {
  for (DeviceType device : {kCpu, kCuda}) {
    Sketch s;
    s.Op("mul.Tensor", {s.Op("arange", {int64_t{1} << 40}), 0.5});
    const int64_t number = device == kCpu ? 8 : 0;  // The factor is a tensor on the host.
    EXPECT_EQ(TraceOf(s, device).peak_bytes, (int64_t{8 + 4} << 40) + number);
  }
}

TEST(TraceTest, NoGradAndAutocastHoldForOneNode) {
  for (DeviceType device : {kCpu, kCuda}) {
    Sketch s;
    const Value x = s.Activation({8, 8});
    const Value half = s.Op("mm", {x, x});
    s.last().autocast = DType::kBFloat16;
    const Value constant = s.Op("mm", {x, x});
    s.last().no_grad = true;
    const Value plain = s.Op("mm", {x, x});
    const Trace trace = TraceOf(s, device);
    EXPECT_EQ(trace.values[half.id].type.dtype, DType::kBFloat16);
    EXPECT_FALSE(trace.values[constant.id].requires_grad);
    EXPECT_EQ(trace.values[plain.id].type.dtype, DType::kFloat32);
    EXPECT_TRUE(trace.values[plain.id].requires_grad);
  }
}

TEST(TraceTest, EachDeviceSavesWhatItsKernelsDo) {
  Sketch dropout;
  dropout.Op("dropout", {dropout.Activation({256}), 0.5, true});
  EXPECT_THAT(SavedBytes(dropout, kCpu), ElementsAre(1024));
  EXPECT_THAT(SavedBytes(dropout, kCuda), ElementsAre(256));
  EXPECT_TRUE(TraceOf(dropout, kCpu).nodes[0].is_random);
  EXPECT_TRUE(TraceOf(dropout, kCuda).nodes[0].is_random);

  Sketch layer;
  layer.Op("layer_norm", {layer.Activation({4, 64}, DType::kBFloat16), List({64})});
  EXPECT_THAT(SavedBytes(layer, kCpu), ElementsAre(512, 8, 8));
  EXPECT_THAT(SavedBytes(layer, kCuda), ElementsAre(512, 16, 16));

  Sketch rms;
  rms.Op("rms_norm", {rms.Activation({4, 64}), List({64}), rms.Weight({64})});
  EXPECT_THAT(SavedBytes(rms, kCpu), UnorderedElementsAre(1024, 16, 1024, 256));
  EXPECT_THAT(SavedBytes(rms, kCuda), UnorderedElementsAre(1024, 16, 256));
}

TEST(TraceTest, AttentionIsFusedWhereTheDeviceFusesIt) {
  struct Case {
    DeviceType device;
    DType dtype;
    int64_t kv_heads;
    double dropout;
    Kernel::Kind kind;
  };
  for (const Case& c : {Case{kCpu, DType::kFloat32, 12, 0, Kernel::kAttention},
                        Case{kCpu, DType::kFloat32, 3, 0, Kernel::kAttention},
                        Case{kCpu, DType::kFloat32, 12, 0.1, Kernel::kMatmul},
                        Case{kCuda, DType::kBFloat16, 3, 0.1, Kernel::kAttention},
                        Case{kCuda, DType::kFloat32, 12, 0, Kernel::kAttention},
                        Case{kCuda, DType::kFloat32, 3, 0, Kernel::kMatmul}}) {
    const NodeTrace node =
        TraceOf(Attention(c.dtype, 12, c.kv_heads, c.dropout), c.device).nodes[0];
    EXPECT_EQ(FlopOf(node.forward, c.kind), 12'582'912);
    EXPECT_EQ(FlopOf(node.backward, c.kind), 12'582'912 * (c.kind == Kernel::kMatmul ? 4 : 5) / 2);
    EXPECT_EQ(node.is_random, c.dropout > 0);
  }
}

TEST(TraceTest, AMaskOnCudaGetsTheEfficientKernel) {
  Sketch s;
  const Value x = s.Activation({2, 4, 40, 16}, DType::kBFloat16);
  s.Op("scaled_dot_product_attention", {x, x, x, s.Data({2, 1, 40, 40}, DType::kBool)});
  const int operand = 2 * 4 * 40 * 16 * 2, bias = 2 * 40 * 40 * 2, logsumexp = 2 * 4 * 64 * 4;
  EXPECT_THAT(SavedBytes(s, kCuda), UnorderedElementsAre(operand, bias, operand, logsumexp, 8, 8));
}

TEST(TraceTest, BadNodesAreNamed) {
  struct Case {
    std::string op;
    std::vector<Arg> args;
    std::string message;
    int outputs = 1;
  };
  const Value x = {0};
  const int64_t huge = int64_t{1} << 40;
  const std::vector<Case> cases = {
      {"no_such_op", {x}, "unknown operator"},
      {"add.Nothing", {x, x}, "unknown operator"},
      {"from_file", {std::string("never_created")}, "not allowed"},
      {"_print", {std::string("text")}, "not allowed", 0},
      {"_backward", {x, List({})}, "not allowed", 0},
      {"_stack", {List({})}, "not allowed"},
      {"item", {x}, "depends on the values"},
      {"nonzero", {x}, "depends on the values"},
      {"narrow.Tensor", {x, 0, Value{1}, 1}, "depends on the values"},
      {"_shape_as_tensor", {x}, "on the host"},
      {"relu", {}, "\"self\" is missing"},
      {"relu", {x, x}, "too many positional"},
      {"relu", {x, {"self", x}}, "given twice"},
      {"relu", {x, {"slope", 1}}, "no argument \"slope\""},
      {"relu", {1.0}, "must be of type Tensor"},
      {"view", {x, List({1.5})}, "\"size\" must be of type"},
      {"view", {x, List({5})}, "invalid for input of size 32"},
      {"relu", {x}, "returns 1 tensors, but the node names 2", 2},
      {"mm", {x, x}, "cannot be multiplied"},
      {"as_strided", {x, List({64}), List({1})}, "storage"},
      {"zeros", {List({huge, huge})}, "overflow"},
      {"expand", {x, List({int64_t{1} << 57, 4, 8})}, "overflow"},
      {"unbind.int", {Value{2}}, "more than 65536"},
      {"native_group_norm", {x, kNone, kNone, 4, 8, 1, 0, 1e-5}, "0 groups", 3},
      {"layer_norm", {x, List({5})}, "does not end in"},
      {"where.self", {x, x, x}, "boolean"},
      {"geqrf", {x}, "no kernel for aten::geqrf", 2},
  };
  for (const Case& c : cases) {
    Sketch s;
    s.Activation({4, 8});
    s.Data({}, DType::kInt64);
    s.Data({huge});
    s.Op(c.op, c.args, c.outputs);
    EXPECT_THAT(ErrorOf(s), AllOf(HasSubstr("node \"n0\""), HasSubstr(c.message)));
  }
}

TEST(TraceTest, OnlyAtenIsAllowed) {
  Sketch s = Linear();
  s.last().op = "node_costs._record_function_enter";
  EXPECT_THAT(ErrorOf(s), HasSubstr("only aten"));
}

TEST(TraceTest, AFailureInBackwardNamesItsNode) {
  Sketch s;
  s.Op("mul_.Tensor", {s.Op("exp", {s.Activation({4})}), 2});
  EXPECT_THAT(ErrorOf(s), AllOf(HasSubstr("node \"n0\""), HasSubstr("changed in place")));
}

TEST(TraceTest, CallsLeaveNothingBehind) {
  const std::unique_ptr<Runner> runner = MakeFakeRunner(kCuda);
  const Sketch good = Attention(DType::kFloat32, 12, 3, 0.1);
  Sketch bad = good;
  bad.Op("mm", {Value{0}, Value{3}});
  bad.last().autocast = DType::kBFloat16;
  const int64_t peak_bytes = runner->TraceGraph(good.graph)->peak_bytes;
  const auto heap_after_calls = [&] {
    for (int i = 0; i < 200; ++i) {
      EXPECT_FALSE(runner->TraceGraph(bad.graph).ok());
      EXPECT_EQ(runner->TraceGraph(good.graph)->peak_bytes, peak_bytes);
    }
    return mallinfo2().uordblks;
  };
  const size_t warm = heap_after_calls();
  EXPECT_LT(heap_after_calls(), warm + 4096);
}

TEST(TraceTest, ThreadsHaveTheirOwnDevices) {
  const Sketch s = Attention(DType::kFloat32, 12, 12, 0.1);
  std::vector<std::jthread> threads;
  for (DeviceType device : {kCpu, kCuda}) {
    threads.emplace_back([&, device, expected = TraceOf(s, device).peak_bytes] {
      for (int i = 0; i < 100; ++i) EXPECT_EQ(TraceOf(s, device).peak_bytes, expected);
    });
  }
}

}  // namespace
}  // namespace meshplan

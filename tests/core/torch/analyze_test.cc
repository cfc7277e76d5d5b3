#include "core/meta_info/analyze.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "absl/log/check.h"
#include "core/torch/fake_runner.h"
#include "tests/core/sketch.h"

namespace meshplan {
namespace {

using ::testing::ElementsAre;
using ::testing::FieldsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

Analysis AnalysisOf(const Sketch& sketch) {
  absl::StatusOr<Analysis> analysis = Analyze(sketch.graph, *MakeFakeRunner(DeviceType::kCpu));
  CHECK_OK(analysis);
  return *std::move(analysis);
}

// saved, output, temp, accumulate and backward size.
std::vector<int64_t> Sizes(const MetaInfo& info) {
  return {info.saved_size, info.output_size, info.temp_size, info.accumulate_size,
          info.backward_size};
}

TEST(AnalyzeTest, DescribesAnMlp) {
  Sketch s;
  const Value x = s.Data({4, 8}), w1 = s.Weight({16, 8}), w2 = s.Weight({2, 16});
  const Value hidden = s.Op("relu", {s.Op("linear", {x, w1})});
  s.Op("sum", {s.Op("pow.Tensor_Scalar", {s.Op("linear", {hidden, w2}), 2})});
  const Analysis a = AnalysisOf(s);

  EXPECT_THAT(Sizes(a.nodes[0]), ElementsAre(128, 0, 256, 128, 128));
  EXPECT_THAT(Sizes(a.nodes[1]), ElementsAre(256, 256, 0, 384, 256));  // It saves its own output.
  EXPECT_THAT(Sizes(a.nodes[2]), ElementsAre(0, 32, 0, 416, 256));     // The next node saves it.
  EXPECT_THAT(Sizes(a.nodes[3]), ElementsAre(32, 0, 32, 416, 32));
  EXPECT_THAT(a.context,
              ElementsAre(FieldsAre("x0", 128), FieldsAre("n1", 256), FieldsAre("n2", 32)));
  EXPECT_EQ(a.nodes[2].context_end, 2);
  EXPECT_THAT(a.nodes[0].parameters, ElementsAre("x1"));
  EXPECT_EQ(a.nodes[0].param_size, 512);
  EXPECT_EQ(a.nodes[0].fwd_flop, 1024);
  EXPECT_EQ(a.nodes[0].bwd_flop, 1024);  // Its input needs no gradient.
  EXPECT_DOUBLE_EQ(a.nodes[0].fwd_time, 1024 / 1.9e12);
  EXPECT_FALSE(a.nodes[0].elementwise_cost);
  EXPECT_EQ(a.nodes[1].fwd_flop, 64);
  EXPECT_EQ(a.totals.parameter_bytes, 640);
  EXPECT_EQ(a.totals.saved_bytes, 416);
  EXPECT_EQ(a.totals.fwd_matmul_flop, 1024 + 256);
  EXPECT_EQ(a.totals.bwd_matmul_flop, 1024 + 512);
  EXPECT_EQ(a.totals.fwd_flop, 1024 + 64 + 256 + 8 + 8);
}

TEST(AnalyzeTest, AViewOfAParameterIsThatParameter) {
  Sketch s;
  const Value x = s.Activation({4, 8}), w = s.Weight({16, 8});
  const Value scale = s.Add(InputKind::kBuffer, {DType::kFloat32, {16}}, false);
  s.Op("mul.Tensor", {s.Op("mm", {x, s.Op("t", {w})}), scale});
  const Analysis a = AnalysisOf(s);
  EXPECT_THAT(a.nodes[0].is_alias, ElementsAre(true));
  EXPECT_THAT(a.nodes[0].inputs, IsEmpty());
  EXPECT_THAT(a.nodes[1].parameters, ElementsAre("x1"));
  EXPECT_EQ(a.nodes[1].inputs.size(), 1);
  EXPECT_THAT(a.nodes[2].buffers, ElementsAre("x2"));
  EXPECT_EQ(a.totals.buffer_bytes, 64);
  EXPECT_THAT(a.context, ElementsAre(FieldsAre("x0", 128)));
}

TEST(AnalyzeTest, ASavedSliceKeepsItsWholeStorage) {
  Sketch s;
  s.Op("sin", {s.Op("slice.Tensor", {s.Op("neg", {s.Activation({100})}), 0, 0, 10})});
  const Analysis a = AnalysisOf(s);
  EXPECT_THAT(Sizes(a.nodes[0]), ElementsAre(0, 400, 0, 400, 400));
  EXPECT_THAT(Sizes(a.nodes[1]), ElementsAre(0, 0, 0, 0, 400));
  EXPECT_THAT(Sizes(a.nodes[2]), ElementsAre(400, 0, 40, 400, 40));
}

TEST(AnalyzeTest, AnInPlaceNodeAllocatesNothing) {
  Sketch s;
  s.Op("relu_", {s.Op("neg", {s.Activation({100})})});
  const MetaInfo relu = AnalysisOf(s).nodes[1];
  EXPECT_THAT(relu.is_alias, ElementsAre(true));
  EXPECT_THAT(Sizes(relu), ElementsAre(400, 0, 0, 400, 400));
  EXPECT_THAT(relu.elementwise_cost->fwd, FieldsAre(400, 0, 0, 0));
}

TEST(AnalyzeTest, ElementwiseCosts) {
  Sketch s;
  const Value x = s.Activation({4, 256});
  s.Op("dropout", {x, 0.5, true});
  s.Op("softmax.int", {x, 1});
  s.Op("mul.Tensor", {s.Weight({256}), x});
  s.Op("dropout", {s.Activation({4, 256}, DType::kBFloat16), 0.5, true});
  const Analysis a = AnalysisOf(s);

  const ElementwiseCost dropout = *a.nodes[0].elementwise_cost;
  EXPECT_THAT(dropout.fwd, FieldsAre(8192, 0, 0, 1024));
  EXPECT_THAT(dropout.bwd, FieldsAre(3072, 0, 1024, 0));
  EXPECT_THAT(dropout.total, FieldsAre(11264, 0, 1024, 1024));
  EXPECT_EQ(dropout.fwd_flop, 1024);
  EXPECT_EQ(dropout.bwd_flop, 1024);
  EXPECT_THAT(dropout.fwd_in, IsEmpty());
  EXPECT_EQ(dropout.fwd_buffer, a.nodes[0].outputs);
  EXPECT_EQ(dropout.fwd_out, a.nodes[0].outputs);
  EXPECT_THAT(a.nodes[1].elementwise_cost->bwd, FieldsAre(4096, 0, 4096, 0));
  EXPECT_THAT(a.nodes[2].elementwise_cost->total, FieldsAre(12288, 0, 0, 0));
  EXPECT_THAT(a.nodes[3].elementwise_cost->fwd, FieldsAre(4096, 0, 0, 1024));
}

TEST(AnalyzeTest, TotalsGoPast64Bits) {
  Sketch s;
  const Value x = s.Data({1 << 20, 1 << 20});
  for (int i = 0; i < 4; ++i) s.Op("mm", {x, x});
  const absl::StatusOr<Analysis> analysis = Analyze(s.graph, *MakeFakeRunner(DeviceType::kCpu));
  ASSERT_TRUE(analysis.ok()) << analysis.status();
  EXPECT_EQ(analysis->totals.fwd_flop, absl::int128{1} << 63);
}

}  // namespace
}  // namespace meshplan

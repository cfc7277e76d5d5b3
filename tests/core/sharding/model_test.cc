#include "core/model/model.h"

#include <string>
#include <vector>

#include "core/lowering/prologue.h"
#include "core/model/build.h"
#include "core/torch/fake_runner.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/core/sketch.h"

namespace meshplan {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

absl::StatusOr<Model> Build(const Sketch& s) {
  return BuildModel(s.graph, *MakeFakeRunner(DeviceType::kCpu));
}

std::vector<std::string> Ops(const Model& model, const std::vector<NodeId>& nodes) {
  std::vector<std::string> ops;
  ops.reserve(nodes.size());
  for (NodeId id : nodes) ops.push_back(model.graph.nodes[id].op.substr(5));
  return ops;
}

TEST(Model, IsCutWhereOneValueCrossesAfterAWeight) {
  Sketch s;
  const Value tied = s.Weight({16, 8});
  Value x = s.Op("embedding", {tied, s.Data({4}, DType::kInt64)});
  const Value h = s.Op("linear", {s.Op("mul.Tensor", {x, s.Weight({8})}), s.Weight({8, 8})});
  x = s.Op("add.Tensor", {x, h});
  const Value logits = s.Op("linear", {s.Op("relu", {x}), tied});
  s.Op("cross_entropy_loss", {logits, s.Data({4}, DType::kInt64)});
  const Model model = *Build(s);
  const auto& segments = model.partition.segments;
  ASSERT_EQ(segments.size(), 3);
  EXPECT_THAT(Ops(model, segments[0].nodes), ElementsAre("embedding"));
  EXPECT_THAT(Ops(model, segments[1].nodes), ElementsAre("mul", "linear", "add"));
  EXPECT_THAT(Ops(model, segments[2].nodes),
              ElementsAre("relu", "linear", "cross_entropy_loss", "div"));
  EXPECT_THAT(Ops(model, model.partition.side_nodes), ElementsAre("ne", "sum"));
  EXPECT_TRUE(model.partition.tied[0]);
  EXPECT_FALSE(model.partition.tied[2]);
}

TEST(Model, IsNotCutAtAViewOfAParameter) {
  Sketch s;
  const Value transposed = s.Op("t", {s.Weight({8, 8})});
  s.Op("sum", {s.Op("mm", {s.Op("mm", {s.Data({4, 8}), transposed}), s.Weight({8, 8})})});
  const Model model = *Build(s);
  EXPECT_THAT(Ops(model, model.partition.segments[0].nodes), ElementsAre("t", "mm"));
}

TEST(Model, AFusedWeightLearnsItsParts) {
  Sketch s;
  const Value rows = s.Op("view", {s.Data({2, 6, 8}), List({12, 8})});
  const Value fused = s.Op("view", {s.Op("mm", {rows, s.Weight({8, 24})}), List({2, 6, 24})});
  s.Op("sum", {s.Op("split.Tensor", {fused, 8, 2}, 3)});
  const Model model = *Build(s);
  EXPECT_THAT(model.value_blocks[1][1], ElementsAre(1, 3));
  EXPECT_THAT(model.value_blocks[model.graph.nodes[1].outputs[0]][0], ElementsAre(1, 2));
}

TEST(Model, WritesGoOutOfPlaceAndRepeatsAndDeadNodesGo) {
  Sketch s;
  const Value x = s.Data({4, 8});
  Value h = s.Op("relu_", {s.Op("linear", {x, s.Weight({8, 8})})});
  s.Op("cos", {h});
  for (int i = 0; i < 2; ++i) h = s.Op("mul.Tensor", {h, s.Op("sin", {x})});
  s.Op("sum", {h});
  const Model model = *Build(s);
  EXPECT_THAT(Ops(model, model.partition.segments[0].nodes),
              ElementsAre("linear", "relu", "mul", "mul", "sum"));
  EXPECT_THAT(Ops(model, model.partition.side_nodes), ElementsAre("sin"));
}

TEST(Model, TensorsThatLendNoElementsAreNoOperands) {
  Sketch s;
  const Value h = s.Op("linear", {s.Data({4, 8}), s.Weight({8, 8})});
  const Value mask = s.Op("new_zeros", {h, List({4, 8})});
  s.Op("fill_.Scalar", {s.Op("select.int", {mask, 0, 0}), 1});
  const Value joined = s.Op("cat", {List({s.Data({0}), h}), -2});
  s.Op("sum", {s.Op("mul.Tensor", {joined, s.Op("type_as", {mask, h})})});
  const Model model = *Build(s);
  EXPECT_THAT(MissingRuleWarnings(model), ElementsAre());
  EXPECT_THAT(Ops(model, model.partition.side_nodes),
              ElementsAre("zeros", "full", "select_scatter", "to"));
}

TEST(Model, AWriteThroughAViewMakesANewTensorOrIsRefusedByNode) {
  Sketch s;
  const Value h = s.Op("linear", {s.Data({4, 8}), s.Weight({8, 8})});
  s.Op("mul_.Scalar", {s.Op("select.int", {h, 0, 0}), 2});
  s.Op("sum", {h});
  const Model model = *Build(s);
  EXPECT_THAT(Ops(model, model.partition.segments.back().nodes),
              ElementsAre("linear", "select", "mul", "select_scatter", "sum"));

  s.Op("mul_.Scalar", {s.Op("diagonal", {h}), 2});
  s.Op("sum", {h});
  EXPECT_THAT(Build(s).status().message(), AllOf(HasSubstr("\"n5\""), HasSubstr("in place")));
}

TEST(Model, NeedsAScalarLossWithAGradient) {
  Sketch s;
  const Value x = s.Data({4, 8});
  s.Op("linear", {x, s.Weight({8, 8})});
  EXPECT_THAT(Build(s).status().message(), HasSubstr("scalar loss, but has shape [4, 8]"));
  s.Op("sum", {x});
  EXPECT_THAT(Build(s).status().message(), HasSubstr("no gradient"));
}

TEST(Prologue, NeverBuildsTheWholeOfASplitMask) {
  Sketch s;
  const Value ids = s.Data({8, 64}, DType::kInt64);
  const Value mask = s.Op("eq.Tensor", {s.Op("unsqueeze", {ids, 1}), s.Op("unsqueeze", {ids, 2})});
  s.Op("sum", {s.Op("mul.Tensor", {mask, s.Weight({64})})});
  const Model model = *Build(s);
  const Placement split = {{AxisPlacement::kShard, {0}}, {AxisPlacement::kShard, {1}}};
  const Prologue prologue = LowerBatchPrologue(model, {4, 2}, /*micro_batches=*/1,
                                               {{model.graph.nodes[2].outputs[0], split}});
  const Program program{.mesh = {4, 2},
                        .inputs = {{"ids", model.graph.inputs[0], prologue.inputs[0].placement}},
                        .graphs = {prologue.graph},
                        .prologue = {.inputs = {"ids"}, .outputs = {"mask"}},
                        .stages = {{}},
                        .loss = "mask"};
  const Replay replay =
      *MakeFakeRunner(DeviceType::kCpu)->ReplayProgram(program, OptimizerNamed("none"));
  // One device's part, and the copy that a step makes of its loss.
  EXPECT_EQ(replay.peak.activation_bytes, 2 * (2 * 32 * 64));
}

}  // namespace
}  // namespace meshplan

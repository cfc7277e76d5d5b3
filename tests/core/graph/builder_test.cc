#include "core/graph/builder.h"

#include <random>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace meshplan {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

struct Call {
  std::string name;
  std::vector<std::string> reads;
};

// The input "x", and a node for each call.
GraphBuilder Builder(const std::vector<Call>& calls, const TensorType& type = {.shape = {4, 8}}) {
  GraphBuilder builder;
  builder.AddInput({.value = builder.Value("x"), .type = type});
  for (const Call& call : calls) {
    Argument::List operands;
    for (const std::string& name : call.reads) operands.push_back(builder.Operand(name));
    builder.AddNode({.name = call.name, .op = "aten.cat", .args = {{operands}}});
  }
  builder.AddOutput("x");
  return builder;
}

// Empty if there is no fault.
std::string Fault(GraphBuilder builder, const GraphLimits& limits = {}) {
  const absl::Status status = std::move(builder).Build(limits).status();
  EXPECT_TRUE(status.ok() || absl::IsInvalidArgument(status)) << status;
  return std::string(status.message());
}

std::string TypeFault(Shape shape, Shape strides = {}) {
  return Fault(Builder({}, {.shape = std::move(shape), .strides = std::move(strides)}));
}

std::string InputFault(Input input) {
  GraphBuilder builder = Builder({});
  input.value = builder.Value("w");
  builder.AddInput(std::move(input));
  return Fault(std::move(builder));
}

std::string ArgumentsFault(Argument::List args, const GraphLimits& limits = {}) {
  GraphBuilder builder = Builder({});
  builder.AddNode({.name = "a", .op = "aten.ones", .args = std::move(args)});
  return Fault(std::move(builder), limits);
}

TEST(GraphBuilder, ResolvesNames) {
  const absl::StatusOr<Graph> graph = Builder({{"a", {"x"}}, {"b", {"a", "x"}}}).Build();
  ASSERT_TRUE(graph.ok()) << graph.status();
  EXPECT_THAT(graph->value_names, ElementsAre("x", "a", "b"));
  EXPECT_THAT(graph->nodes[1].Operands(), ElementsAre(1, 0));
  EXPECT_THAT(graph->nodes[1].outputs, ElementsAre(2));
}

TEST(GraphBuilder, DropsOnlyContiguousStrides) {
  EXPECT_THAT(Builder({}, {.shape = {4, 8}, .strides = {8, 1}}).Build()->inputs[0].type.strides,
              ElementsAre());
  EXPECT_THAT(Builder({}, {.shape = {4, 8}, .strides = {1, 4}}).Build()->inputs[0].type.strides,
              ElementsAre(1, 4));
}

TEST(ValidateGraph, TellsUndefinedValuesApart) {
  EXPECT_EQ(Fault(Builder({{"a", {"y"}}})),
            R"(node "a": it reads "y", which no input or node defines)");
  EXPECT_EQ(Fault(Builder({{"a", {"c"}}, {"b", {"a"}}, {"c", {"b"}}})),
            R"(node "a": it reads "c" from node "c", which depends on it: that is a cycle)");
  EXPECT_THAT(Fault(Builder({{"a", {"a"}}})), HasSubstr("cycle"));
  EXPECT_THAT(Fault(Builder({{"a", {"b"}}, {"b", {"x"}}})), HasSubstr("which comes later"));
}

// The reference is the transitive closure of the edges.
TEST(ValidateGraph, BlamesTheFirstNodeThatReadsAhead) {
  constexpr int kNodes = 6;
  std::mt19937 random(1);
  for (int trial = 0; trial < 500; ++trial) {
    std::vector<Call> calls;
    bool reaches[kNodes][kNodes] = {};
    int reader = -1, ahead = -1;
    for (int node = 0; node < kNodes; ++node) {
      Call& call = calls.emplace_back(absl::StrCat("n", node));
      for (int other = 0; other < kNodes; ++other) {
        if (random() % (other < node ? 2 : 12) != 0) continue;
        call.reads.push_back(absl::StrCat("n", other));
        reaches[node][other] = true;
        if (other >= node && reader < 0) reader = node, ahead = other;
      }
    }
    for (int via = 0; via < kNodes; ++via) {
      for (auto& row : reaches) {
        for (int to = 0; to < kNodes; ++to) row[to] |= row[via] && reaches[via][to];
      }
    }
    const std::string fault = Fault(Builder(calls));
    ASSERT_EQ(fault.empty(), reader < 0) << fault;
    if (reader < 0) continue;
    EXPECT_THAT(fault, HasSubstr(absl::StrCat("node \"n", reader, "\":")));
    EXPECT_THAT(fault, HasSubstr(reaches[ahead][reader] ? "cycle" : "comes later"));
  }
}

TEST(ValidateGraph, RefusesMissingAndDuplicateNames) {
  EXPECT_EQ(Fault(Builder({{"a"}, {""}})), "graph.nodes[1] has no name");
  EXPECT_THAT(Fault(Builder({{"a"}, {"a"}})), HasSubstr(R"(node "a": duplicate name)"));
  EXPECT_THAT(Fault(Builder({{"x"}})), HasSubstr(R"(node "x": duplicate name)"));
  EXPECT_THAT(InputFault({.aliases = {"x"}}), HasSubstr(R"(input "w": duplicate name: "x")"));
  EXPECT_THAT(Fault(GraphBuilder()), HasSubstr("graph.outputs is empty"));
  GraphBuilder builder = Builder({});
  builder.AddOutput("loss");
  EXPECT_THAT(Fault(builder), HasSubstr(R"(graph.outputs names "loss")"));
}

TEST(ValidateGraph, ChecksTypes) {
  constexpr int64_t kHuge = int64_t{1} << 40;
  EXPECT_EQ(TypeFault({}), "");
  EXPECT_EQ(TypeFault({0, 3}), "");
  EXPECT_EQ(TypeFault({4, 8}, {0, 1}), "");
  EXPECT_EQ(TypeFault({4, -8}), R"(input "x": type.shape[1] is a negative size, -8)");
  EXPECT_THAT(TypeFault({kHuge, kHuge}), HasSubstr("overflows"));
  EXPECT_THAT(TypeFault({0, kHuge, kHuge}), HasSubstr("overflows"));
  EXPECT_THAT(TypeFault({kHuge, kHuge}, {kHuge, 1}), HasSubstr("overflows"));
  EXPECT_THAT(TypeFault({kHuge}, {kHuge}), HasSubstr("type.strides [1099511627776] overflow"));
  EXPECT_THAT(TypeFault({4, 8}, {1}), HasSubstr("type.strides has 1 entries"));
  EXPECT_THAT(TypeFault({4, 8}, {-8, 1}), HasSubstr("type.strides[0] is negative"));
}

TEST(ValidateGraph, ChecksInputs) {
  EXPECT_THAT(InputFault({.type = {DType::kInt64}, .requires_grad = true}),
              HasSubstr("int64 has no gradient"));
  EXPECT_EQ(InputFault({.kind = InputKind::kConstant, .data = "1234"}), "");
  EXPECT_THAT(InputFault({.kind = InputKind::kConstant, .data = "123"}), HasSubstr("has 3 bytes"));
  EXPECT_THAT(InputFault({.data = "1234"}), HasSubstr("only a constant"));
}

TEST(ValidateGraph, ChecksArguments) {
  EXPECT_THAT(ArgumentsFault({{true, "a"}, {true}}), HasSubstr("positional argument follows"));
  EXPECT_THAT(ArgumentsFault({{true, "a"}, {true, "a"}}), HasSubstr("given twice"));
  EXPECT_THAT(ArgumentsFault({{Argument::List{{true, "a"}}}}), HasSubstr("item of a list"));
}

TEST(ValidateGraph, AcceptsEachLimitAndNoMore) {
  EXPECT_EQ(Fault(Builder({{"a"}}), {.nodes = 1, .inputs = 1, .rank = 2}), "");
  EXPECT_EQ(Fault(Builder({{"a"}, {"b"}}), {.nodes = 1}),
            "the size of graph.nodes is 2, but the limit is 1");
  EXPECT_THAT(Fault(Builder({}), {.inputs = 0}), HasSubstr("graph.inputs is 1"));
  EXPECT_THAT(Fault(Builder({}), {.rank = 1}), HasSubstr("rank is 2"));
  EXPECT_EQ(Fault(Builder({{std::string(1024, 'a')}})), "");
  EXPECT_THAT(Fault(Builder({{std::string(1025, 'a')}})), HasSubstr("its name is 1025"));
  EXPECT_EQ(ArgumentsFault({{Argument::List(3)}}, {.list_length = 3}), "");
  EXPECT_THAT(ArgumentsFault({{Argument::List(4)}}, {.list_length = 3}), HasSubstr("list is 4"));
  Argument nested{true};
  for (int depth = 1; depth <= 5; ++depth) {
    nested = Argument{Argument::List{nested}};
    EXPECT_EQ(ArgumentsFault({nested}).empty(), depth <= 4);
  }
}

}  // namespace
}  // namespace meshplan

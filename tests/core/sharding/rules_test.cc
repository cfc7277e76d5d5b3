#include "core/sharding/rules/rules.h"

#include <string>
#include <utility>
#include <vector>

#include "gtest/gtest.h"

namespace meshplan {
namespace {

Argument Int(std::string name, int64_t value) { return {value, std::move(name)}; }

std::string RuleFor(std::string op, std::vector<Sizes> operands, std::vector<Sizes> outputs,
                    std::vector<Argument> args = {}) {
  const Node node{.op = std::move(op), .args = std::move(args)};
  const auto rule = FindRule({node, std::move(operands), std::move(outputs)}, false);
  return rule ? rule->ToString() : "none";
}

TEST(Rules, Pointwise) {
  EXPECT_EQ(RuleFor("aten.to", {{4, 1}, {8}, {}}, {{4, 8}}), "a 1, b, () -> a b");
  EXPECT_EQ(RuleFor("aten.detach", {{4, 8}}, {{4, 8}}), "a b -> a b");
  EXPECT_EQ(RuleFor("aten.to", {{4}, {2, 4}}, {{4}}), "none");
  EXPECT_EQ(RuleFor("aten.ones", {}, {{4, 8}}), " -> a b");
  EXPECT_EQ(RuleFor("aten.arange", {}, {{8}}), " -> A");
  EXPECT_EQ(RuleFor("aten.trace", {{8, 2}}, {{}}), "none");
}

TEST(Rules, Views) {
  EXPECT_EQ(RuleFor("aten.view", {{8, 4}}, {{2, 16}}), "(a b) c -> a (b c)");
  EXPECT_EQ(RuleFor("aten.view", {{12, 8}}, {{16, 6}}), "(a B) C -> (a D) E");
  EXPECT_EQ(RuleFor("aten.reshape", {{3, 4, 5}}, {{4, 3, 5}}), "A B c -> D E c");
  EXPECT_EQ(RuleFor("aten.unsqueeze", {{4, 8}}, {{4, 1, 8}}), "a b -> a 1 b");
  EXPECT_EQ(RuleFor("aten.expand", {{4, 1}}, {{2, 4, 8}}), "a 1 -> b a c");
  EXPECT_EQ(RuleFor("aten.transpose", {{2, 4, 8}}, {{8, 4, 2}}, {Int("dim0", -1), Int("dim1", 0)}),
            "a b c -> c b a");
  EXPECT_EQ(RuleFor("aten.permute", {{2, 4, 8}}, {{4, 8, 2}}, {Arg("dims", Shape{1, -1, 0})}),
            "a b c -> b c a");
  EXPECT_EQ(RuleFor("aten.split", {{4, 24}}, {{4, 8}, {4, 8}, {4, 8}}, {Int("dim", 1)}),
            "a (B c) -> a c, a c, a c");
  EXPECT_EQ(RuleFor("aten.split", {{4, 12}}, {{4, 8}, {4, 4}}, {Int("dim", 1)}),
            "a (B c) -> a (D c), a c");
  EXPECT_EQ(RuleFor("aten.slice", {{4, 8}}, {{4, 3}}, {Int("dim", 1)}), "a B -> a C");
  EXPECT_EQ(RuleFor("aten.select", {{4, 8}}, {{8}}, {Int("dim", 0)}), "A b -> b");
}

TEST(Rules, Indexing) {
  EXPECT_EQ(RuleFor("aten.embedding", {{9, 8}, {2, 4}}, {{2, 4, 8}}), "a b, c d -> c d b");
  EXPECT_EQ(RuleFor("aten.cat", {{4, 2}, {4, 3}}, {{4, 5}}, {Int("dim", -1)}), "a B, a C -> a D");
  EXPECT_EQ(RuleFor("aten.stack", {{4}, {4}}, {{4, 2}}, {Int("dim", -1)}), "a, a -> a B");
  EXPECT_EQ(RuleFor("aten.pad", {{4, 8}}, {{4, 9}}, {Arg("pad", Shape{0, 1})}), "a B -> a C");
  EXPECT_EQ(RuleFor("aten.gather", {{4, 8}, {1, 2}}, {{1, 2}}, {Int("dim", 1)}), "none");
  const Argument indices{Argument::List(2, {Argument::Value{}}), "indices"};
  EXPECT_EQ(RuleFor("aten.index", {{5, 6, 7}, {2, 1}, {3}}, {{2, 3, 7}}, {indices}),
            "A B c, d 1, e -> d e c");
}

TEST(Rules, Matmuls) {
  EXPECT_EQ(RuleFor("aten.linear", {{2, 4, 8}, {6, 8}}, {{2, 4, 6}}), "a b c, d c -> a b d");
  EXPECT_EQ(RuleFor("aten.addmm", {{6}, {4, 8}, {8, 6}}, {{4, 6}}), "a, b c, c a -> b a");
  EXPECT_EQ(RuleFor("aten.matmul", {{2, 4, 8}, {8, 6}}, {{2, 4, 6}}), "a b c, c d -> a b d");
  EXPECT_EQ(RuleFor("aten.outer", {{4}, {8}}, {{4, 8}}), "a, b -> a b");
  EXPECT_EQ(RuleFor("aten.conv1d", {{2, 4, 9}, {6, 4, 3}}, {{2, 6, 7}}, {Int("groups", 1)}),
            "a b C, d b E -> a d F");
  const std::string attention = "aten.scaled_dot_product_attention";
  const Sizes q = {2, 8, 6, 4}, kv = {2, 2, 6, 4};
  EXPECT_EQ(RuleFor(attention, {q, q, q, {2, 1, 6, 6}}, {q}),
            "a b c D, a b E F, a b G H, a 1 c I -> a b c J");
  EXPECT_EQ(RuleFor(attention, {q, kv, kv}, {q}, {{true, "is_causal"}, {true, "enable_gqa"}}),
            "a (b c) d E, a b F G, a b H I -> a (b c) d J");
}

TEST(Rules, Reductions) {
  EXPECT_EQ(RuleFor("aten.sum", {{4, 8}}, {{}}), "a b -> ()");
  EXPECT_EQ(RuleFor("aten.mean", {{4, 8}}, {{4, 1}}, {Arg("dim", Shape{-1}), {true, "keepdim"}}),
            "a b -> a 1");
  EXPECT_EQ(RuleFor("aten.amax", {{4, 8}}, {{8}}, {Arg("dim", Shape{0})}), "A b -> b");
  EXPECT_EQ(RuleFor("aten.softmax", {{4, 8}}, {{4, 8}}, {Int("dim", 1)}), "a B -> a C");
  EXPECT_EQ(
      RuleFor("aten.layer_norm", {{4, 8}, {8}}, {{4, 8}}, {Arg("normalized_shape", Shape{8})}),
      "a B, C -> a D");
  EXPECT_EQ(RuleFor("aten.cross_entropy_loss", {{4, 8}, {4}}, {{}}, {Int("reduction", 2)}),
            "a b, a -> ()");
  EXPECT_EQ(RuleFor("aten.cross_entropy_loss", {{4, 8}, {4}}, {{}}, {Int("reduction", 1)}), "none");
}

}  // namespace
}  // namespace meshplan

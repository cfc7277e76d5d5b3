#include "core/cluster/cluster.h"

#include <cmath>

#include "core/cluster/timing.h"
#include "core/cluster/units.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace meshplan {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using enum CollectiveKind;

TEST(ParseBytes, ReadsSizesAsPeopleTypeThem) {
  EXPECT_EQ(*ParseBytes("72GiB"), int64_t{72} << 30);
  EXPECT_EQ(*ParseBytes(" 1.5 gb "), 1'500'000'000);
  EXPECT_EQ(*ParseBytes("4096"), 4096);
  EXPECT_EQ(*ParseBytes("5e7"), 50'000'000);
  for (const char* text : {"", "GB", "72G", "1,5GB", "-1MB", "0", "nan", "1e30TB", "1 2 MB"}) {
    EXPECT_FALSE(ParseBytes(text).ok()) << text;
  }
}

TEST(ParseCluster, ReadsPresetsAndNamesWhatIsWrong) {
  const Cluster cluster = *ParseCluster("H100-80GB:4X8");
  EXPECT_EQ(cluster.devices(), 32);
  EXPECT_EQ(cluster.device.type, DeviceType::kCuda);
  EXPECT_THAT(ParseCluster("h100:1x8").status().message(), HasSubstr("h100-80gb"));
  EXPECT_THAT(ParseCluster("cpu:4").status().message(), HasSubstr("NODESxDEVICES"));
  EXPECT_THAT(ParseCluster("cpu:0x4").status().message(), HasSubstr("cluster.nodes"));
}

TEST(PresetFor, KnowsGpusByTheirDriversNamesAndTheirMemory) {
  constexpr int64_t kMiB = 1 << 20;
  EXPECT_EQ(PresetFor("NVIDIA H100 80GB HBM3", 81559 * kMiB), "h100-80gb");
  EXPECT_EQ(PresetFor("NVIDIA A100-SXM4-40GB", 40960 * kMiB), "a100-40gb");
  EXPECT_EQ(PresetFor("NVIDIA A100-SXM4-80GB", 81920 * kMiB), "a100-80gb");
  EXPECT_EQ(PresetFor("NVIDIA GeForce RTX 4090", 24564 * kMiB), "rtx-4090-24gb");
  EXPECT_EQ(PresetFor("NVIDIA L4", 23034 * kMiB), "l4-24gb");
  EXPECT_EQ(PresetFor("NVIDIA H100 80GB HBM3 MIG 1g.10gb", 9984 * kMiB), std::nullopt);
  EXPECT_EQ(PresetFor("NVIDIA RTX A1000", 81920 * kMiB), std::nullopt);
}

TEST(ValidateCluster, RefusesRatesThatAreNotNumbers) {
  Cluster cluster = *ParseCluster("cpu:2x1");
  cluster.inter_node.bytes_per_second = std::nan("");
  EXPECT_THAT(ValidateCluster(cluster).message(), HasSubstr("inter_node.bytes_per_second"));
}

TEST(ValidateMesh, NamesBothCounts) {
  EXPECT_THAT(ValidateMesh({2, 2}, *ParseCluster("cpu:1x2")).message(),
              AllOf(HasSubstr("4 devices"), HasSubstr("has 2")));
  EXPECT_FALSE(ValidateMesh({-2, -1}, *ParseCluster("cpu:1x2")).ok());
}

// Bus bandwidth as nccl-tests defines it. Its runs on eight NVLink 4 GPUs give 361 to 367 GB/s for
// large rings, and the model is meant to lie a little below.
TEST(Timing, RingsInANodeReachTheMeasuredBandwidth) {
  const Timing timing(*ParseCluster("h200-141gb:1x8"), {8});
  const double bytes = 0x1p34;
  EXPECT_NEAR(bytes * 7 / 8 / timing.Seconds(kAllGather, {0}, bytes), 335e9, 30e9);
  EXPECT_NEAR(bytes * 14 / 8 / timing.Seconds(kAllReduce, {0}, bytes), 335e9, 30e9);
}

TEST(Timing, KnowsWhichLinksAnAxisCrosses) {
  const Cluster cluster = *ParseCluster("h100-80gb:8x8");
  const Timing timing(cluster, {8, 1, 8});
  EXPECT_GT(timing.Seconds(kAllGather, {0}, 1e9), 8 * timing.Seconds(kAllGather, {2}, 1e9));
  EXPECT_EQ(timing.Seconds(kAllGather, {1}, 1e9), 0);
  EXPECT_EQ(timing.Seconds(kAllGather, {0, 2}, 1e9),
            Timing(cluster, {64}).Seconds(kAllGather, {0}, 1e9));
}

TEST(Timing, ALargeProductIsBoundByArithmeticAndACopyByMemory) {
  const Timing timing(*ParseCluster("a100-80gb:1x1"), {1});
  const int64_t n = 8192;
  const Kernel product{Kernel::kMatmul, DType::kBFloat16, 2 * n * n * n, 6 * n * n, n, n * n};
  EXPECT_NEAR(product.flop / timing.Seconds(product), 271e12, 20e12);  // The best measured.
  EXPECT_NEAR(4e9 / timing.Seconds(Kernel{.bytes = 4'000'000'000}), 0.65 * 2039e9, 10e9);
}

TEST(Timing, OtherKernelsChangeOnlyWhatTheyReplace) {
  const Cluster cluster = *ParseCluster("a100-80gb:1x1");
  const Timing eager(cluster, {1}), other(cluster, {1}, {Kernels::Attention::kFlash2023, true});
  const Kernel copy{.bytes = 1 << 30};
  const Kernel thin_product{Kernel::kMatmul, DType::kBFloat16, 1 << 30, 1 << 30, 4096, 1 << 17};
  const Kernel attention{Kernel::kAttention, DType::kBFloat16, int64_t{1} << 40, 1 << 20, 4096};
  EXPECT_LT(other.Seconds(copy), eager.Seconds(copy));
  EXPECT_EQ(other.Seconds(thin_product), eager.Seconds(thin_product));
  EXPECT_GT(other.Seconds(attention), eager.Seconds(attention));
}

TEST(Timing, AVoltaRunsBFloat16AsFloat32) {
  const Timing timing(*ParseCluster("v100-32gb:1x1"), {1});
  const auto seconds = [&](DType dtype) {
    return timing.Seconds(Kernel{Kernel::kMatmul, dtype, int64_t{1} << 40, 0, 8192, 1 << 26});
  };
  EXPECT_EQ(seconds(DType::kBFloat16), seconds(DType::kFloat32));
  EXPECT_LT(seconds(DType::kFloat16), seconds(DType::kFloat32) / 7);
}

TEST(Timing, CollectivesReachAllOfAMeasuredBandwidth) {
  Cluster cluster = *ParseCluster("h100-80gb:4x8");
  cluster.inter_node = {.bytes_per_second = 160e9 / 8, .measured_by = "a test"};
  const double bytes = 0x1p36;
  EXPECT_NEAR(bytes * 31 / 32 / Timing(cluster, {32}).Seconds(kAllGather, {0}, bytes), 160e9, 1e9);
}

}  // namespace
}  // namespace meshplan

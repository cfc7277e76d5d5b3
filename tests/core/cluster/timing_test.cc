#include "core/cluster/timing.h"

#include <algorithm>
#include <cmath>

#include "core/cluster/efficiency_table.h"
#include "core/cluster/kernel_time.h"
#include "core/cluster/parse.h"
#include "core/cluster/presets.h"
#include "gtest/gtest.h"

namespace meshplan {
namespace {

using enum CollectiveKind;
using enum Kernel::Family;

Timing On(std::string_view preset, Kernels kernels = {}) {
  return {PresetNamed(preset), {1}, kernels};
}

Kernel Product(DType dtype, int64_t m, int64_t n, int64_t k) {
  return {.kind = Kernel::kMatmul,
          .dtype = dtype,
          .flop = 2 * m * n * k,
          .bytes = (m * k + k * n + m * n) * dtype.bytes(),
          .depth = k,
          .outputs = m * n,
          .width = std::min(m, n),
          .family = kProduct};
}

// Causal, with 64 heads of width 128.
Kernel Attention(int64_t keys) {
  const int64_t rows = 64 * keys;
  return {.kind = Kernel::kAttention,
          .dtype = DType::kBFloat16,
          .flop = 4 * rows * keys * 128,
          .bytes = 8 * rows * 128,
          .depth = keys,
          .outputs = rows,
          .width = 128,
          .family = kFlashAttention,
          .causal = true};
}

TEST(Efficiency, FollowsAPowerLawBetweenItsPointsAndIsLevelBeyond) {
  // sqrt(depth) * width, at depths 1, 4 and 16 and widths 1 and 10.
  const Efficiency efficiency{
      {{{{&WorkShape::depth, 1, 16, 3, 1, 16}, {&WorkShape::width, 1, 10, 2, 2, 10}},
        {1, 10, 2, 20, 4, 40}}}};
  EXPECT_NEAR(efficiency.At({.depth = 9, .width = 7}), 21, 1e-9);
  EXPECT_NEAR(efficiency.At({.depth = 1000, .width = 0}), 4, 1e-9);
  EXPECT_TRUE(efficiency.Covers({.depth = 30, .width = 1}));
  EXPECT_FALSE(efficiency.Covers({.depth = 33, .width = 5}));
}

TEST(EfficiencyTables, HaveAPositiveFactorForEachPoint) {
  const auto check = [](const Efficiency& efficiency) {
    for (const EfficiencyGrid& grid : efficiency.grids) {
      size_t points = 1;
      for (const EfficiencyGrid::Axis& axis : grid.axes) points *= axis.points;
      ASSERT_EQ(grid.factors.size(), points);
      EXPECT_GT(std::ranges::min(grid.factors), 0);
    }
  };
  for (const EfficiencyTable& table : EfficiencyTables()) {
    for (const auto& [key, efficiency] : table.kernels) check(efficiency);
    for (const auto& [kind, efficiency] : table.collectives) check(efficiency);
  }
}

TEST(Timing, NoLargeKernelBeatsTheDataSheet) {
  for (const Cluster& cluster : Presets()) {
    const Timing timing(cluster, {1});
    for (int family = 0; family <= static_cast<int>(kMaskedCudnnAttention); ++family) {
      for (DType dtype : {DType::kFloat16, DType::kFloat32}) {
        Kernel kernel = Product(dtype, 16384, 8192, 512);
        kernel.family = static_cast<Kernel::Family>(family);
        if (kernel.family < kProduct) kernel.kind = Kernel::kOther;
        if (kernel.family >= kFlashAttention) kernel.kind = Kernel::kAttention;
        for (bool is_backward : {false, true}) {
          kernel.is_backward = is_backward && kernel.family != kElementwise;
          const double seconds = timing.Seconds(kernel);
          SCOPED_TRACE(cluster.device.name + " " + std::to_string(family));
          EXPECT_TRUE(std::isfinite(seconds));
          EXPECT_GE(seconds, kernel.bytes / cluster.device.memory_bytes_per_second);
          if (kernel.is_costly())
            EXPECT_GE(seconds, kernel.flop / cluster.device.half_flop_per_second);
        }
      }
    }
  }
}

TEST(Timing, ADevicesEfficienciesScaleItsLargeKernels) {
  Cluster slow = PresetNamed("a100-80gb");
  slow.device.matmul_efficiency /= 2;
  slow.device.attention_efficiency /= 4;
  const Kernel product = Product(DType::kBFloat16, 8192, 8192, 8192), attention = Attention(16384);
  EXPECT_NEAR(Timing(slow, {1}).Seconds(product) / On("a100-80gb").Seconds(product), 2, 0.1);
  EXPECT_NEAR(Timing(slow, {1}).Seconds(attention) / On("a100-80gb").Seconds(attention), 4, 0.2);
}

TEST(Timing, ADeviceWithOnlyItsRatesIsTimedNearItsPreset) {
  const Device& known = PresetNamed("a100-80gb").device;
  const Timing bare({.device = {.type = DeviceType::kCuda,
                                .memory_bytes_per_second = known.memory_bytes_per_second,
                                .half_flop_per_second = known.half_flop_per_second,
                                .float_flop_per_second = known.float_flop_per_second}},
                    {1});
  for (const Kernel& kernel : {Product(DType::kBFloat16, 4096, 1024, 1024),
                               Kernel{.bytes = 1 << 30, .family = kStrided}}) {
    EXPECT_NEAR(bare.Seconds(kernel) / On("a100-80gb").Seconds(kernel), 1, 0.25);
    EXPECT_FALSE(bare.TimeOf(kernel).is_covered);
  }
}

TEST(Timing, Float32UsesTf32InConvolutionsAndOnRequestInProducts) {
  const Kernel product = Product(DType::kFloat32, 65536, 1024, 4608);
  Kernel convolution = product;
  convolution.family = kChannelsLastConvolution;
  Cluster cluster = PresetNamed("a100-80gb");
  const double without_tensor_cores = product.flop / cluster.device.float_flop_per_second;
  EXPECT_GT(On("a100-80gb").Seconds(product), without_tensor_cores);
  EXPECT_LT(On("a100-80gb").Seconds(convolution), without_tensor_cores / 4);
  cluster.device.tf32_matmul = true;
  EXPECT_LT(Timing(cluster, {1}).Seconds(product), without_tensor_cores / 4);
}

TEST(Timing, PyTorchsAttentionIsCudnnsFromHopperOn) {
  const Kernels flash{Kernels::Attention::kFlash};
  const Kernel kernel = Attention(8192);
  EXPECT_EQ(On("a100-80gb").Seconds(kernel), On("a100-80gb", flash).Seconds(kernel));
  EXPECT_LT(On("h100-80gb").Seconds(kernel), 0.7 * On("h100-80gb", flash).Seconds(kernel));
}

TEST(Timing, SaysWhichKernelsAreOutsideWhatWasMeasured) {
  const Kernel usual = Product(DType::kBFloat16, 8192, 4096, 4096);
  EXPECT_TRUE(On("h100-80gb").TimeOf(usual).is_covered);
  EXPECT_FALSE(On("mi300x-192gb").TimeOf(usual).is_covered);
  EXPECT_FALSE(On("h100-80gb").TimeOf(Product(DType::kBFloat16, 64, 64, 1 << 22)).is_covered);
}

TEST(Timing, OtherKernelsChangeOnlyWhatTheyReplace) {
  const Timing eager = On("a100-80gb"),
               other = On("a100-80gb", {Kernels::Attention::kFlash2023, true});
  const Kernel copy{.bytes = 1 << 30}, thin_product = Product(DType::kBFloat16, 1 << 17, 1, 4096);
  EXPECT_LT(other.Seconds(copy), eager.Seconds(copy));
  EXPECT_EQ(other.Seconds(thin_product), eager.Seconds(thin_product));
  EXPECT_GT(other.Seconds(Attention(4096)), eager.Seconds(Attention(4096)));
}

TEST(Timing, AVoltaRunsBFloat16AsFloat32) {
  const auto seconds = [](DType dtype) {
    return On("v100-32gb").Seconds(Product(dtype, 8192, 8192, 8192));
  };
  EXPECT_NEAR(seconds(DType::kBFloat16) / seconds(DType::kFloat32), 1, 0.01);
  EXPECT_LT(seconds(DType::kFloat16), seconds(DType::kFloat32) / 6);
}

// Bus bandwidth as nccl-tests defines it. Its runs on eight NVLink 4 GPUs give 361 to 367 GB/s for
// large rings, and the model is meant to lie a little below.
TEST(Timing, RingsInANodeReachTheMeasuredBandwidth) {
  const Timing timing(*ParseCluster("h200-141gb:1x8"), {8});
  const double bytes = 0x1p34;
  EXPECT_NEAR(bytes * 7 / 8 / timing.Seconds(kAllGather, {0}, bytes), 350e9, 17e9);
  // NCCL sums in the switch there, which nccl-tests reports as about 480 GB/s.
  EXPECT_NEAR(bytes * 14 / 8 / timing.Seconds(kAllReduce, {0}, bytes), 470e9, 30e9);
}

TEST(Timing, ACollectiveHidesOnlyBehindTheKernelsBeforeItsWait) {
  const Timing timing(*ParseCluster("h100-80gb:1x8"), {8});
  const Kernel product = Product(DType::kBFloat16, 8192, 8192, 8192);
  const auto shown = [&](int64_t bytes, std::optional<size_t> awaited_after) {
    Work work = {{product, product}, {{kAllGather, {0}, bytes}}};
    if (awaited_after) work.waits.push_back({*awaited_after, work.transfers[0].ticket.emplace(1)});
    return timing.CollectiveSeconds(work);
  };
  const double brief = timing.Seconds(kAllGather, {0}, 1e8);
  EXPECT_DOUBLE_EQ(shown(1e8, std::nullopt), brief);
  EXPECT_DOUBLE_EQ(shown(1e8, 0), brief);
  EXPECT_DOUBLE_EQ(shown(1e8, 1), kOverlapLoss * brief);
  const double lasting = timing.Seconds(kAllGather, {0}, 1e10);
  EXPECT_NEAR(shown(1e10, 1), lasting - (1 - kOverlapLoss) * timing.Seconds(product), 1e-12);
}

TEST(OnShare, GivesALoopFewerChunksAndThenSmallerOnes) {
  Kernel loop = Product(DType::kBFloat16, 4096, 32768, 1024);
  loop.runs = 64;
  for (int64_t parts = 1; parts <= 1024; parts *= 2) {
    const Kernel own = OnShare(loop, 1.0 / parts);
    EXPECT_EQ(own.runs, std::max<int64_t>(64 / parts, 1));
    EXPECT_EQ(parts * own.runs * own.flop, loop.runs * loop.flop);
  }
}

TEST(OnShare, KeepsOnlyTheLaunchesThatASmallerTensorNeedsToo) {
  const Kernel in_pieces{.bytes = int64_t{64} << 32, .launches = 64};
  EXPECT_EQ(OnShare(in_pieces, 1.0 / 8).launches, 8);
  EXPECT_EQ(OnShare(in_pieces, 1.0 / 4096).launches, 1);
  EXPECT_EQ(OnShare({.bytes = 1 << 20, .launches = 3}, 1.0 / 8).launches, 3);
}

TEST(Timing, KnowsWhichLinksAnAxisCrosses) {
  const Cluster cluster = *ParseCluster("h100-80gb:8x8");
  const Timing timing(cluster, {8, 1, 8});
  EXPECT_GT(timing.Seconds(kAllGather, {0}, 1e9), 8 * timing.Seconds(kAllGather, {2}, 1e9));
  EXPECT_EQ(timing.Seconds(kAllGather, {1}, 1e9), 0);
  EXPECT_EQ(timing.Seconds(kAllGather, {0, 2}, 1e9),
            Timing(cluster, {64}).Seconds(kAllGather, {0}, 1e9));
}

TEST(Timing, CollectivesReachAllOfAMeasuredBandwidth) {
  Cluster cluster = *ParseCluster("h100-80gb:4x8");
  cluster.inter_node = {.bytes_per_second = 160e9 / 8, .measured_by = "a test"};
  const double bytes = 0x1p36;
  EXPECT_NEAR(bytes * 31 / 32 / Timing(cluster, {32}).Seconds(kAllGather, {0}, bytes), 160e9, 1e9);
}

}  // namespace
}  // namespace meshplan

#include "core/cluster/cluster.h"

#include <cmath>

#include "core/base/units.h"
#include "core/cluster/parse.h"
#include "core/cluster/presets.h"
#include "core/cluster/validate.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace meshplan {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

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
  EXPECT_EQ(PresetFor("NVIDIA A100-PCIE-40GB", 40960 * kMiB), "a100-pcie-40gb");
  EXPECT_EQ(PresetFor("NVIDIA A100 80GB PCIe", 81920 * kMiB), "a100-pcie-80gb");
  EXPECT_EQ(PresetFor("NVIDIA H100 PCIe", 81559 * kMiB), "h100-pcie-80gb");
  EXPECT_EQ(PresetFor("NVIDIA H100 NVL", 95830 * kMiB), "h100-nvl-94gb");
  EXPECT_EQ(PresetFor("NVIDIA H200", 143771 * kMiB), "h200-141gb");
  EXPECT_EQ(PresetFor("NVIDIA H200 NVL", 143771 * kMiB), "h200-nvl-141gb");
  EXPECT_EQ(PresetFor("NVIDIA A10G", 23028 * kMiB), "a10g-24gb");
  EXPECT_EQ(PresetFor("NVIDIA A800-SXM4-80GB", 81920 * kMiB), "a800-80gb");
  EXPECT_EQ(PresetFor("NVIDIA A800 80GB PCIe", 81920 * kMiB), "a800-pcie-80gb");
  EXPECT_EQ(PresetFor("NVIDIA GH200 480GB", 97871 * kMiB), "gh200-96gb");
  EXPECT_EQ(PresetFor("NVIDIA GH200 144G HBM3e", 146831 * kMiB), "gh200-144gb");
  EXPECT_EQ(PresetFor("NVIDIA GB200", 189471 * kMiB), "gb200-186gb");
  EXPECT_EQ(PresetFor("NVIDIA GeForce RTX 3090", 24576 * kMiB), "rtx-3090-24gb");
  EXPECT_EQ(PresetFor("Tesla V100-PCIE-32GB", 32768 * kMiB), "v100-pcie-32gb");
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

TEST(Presets, AreValidInAnySize) {
  for (Cluster cluster : Presets()) {
    cluster.nodes = cluster.devices_per_node = 8;
    EXPECT_EQ(ValidateCluster(cluster), absl::OkStatus()) << cluster.device.name;
  }
}

TEST(ValidateCluster, NamesTheEfficiencyTables) {
  Cluster cluster = *ParseCluster("h100-80gb:1x1");
  cluster.device.efficiency_table = "h100";
  EXPECT_THAT(ValidateCluster(cluster).message(),
              AllOf(HasSubstr("device.efficiency_table"), HasSubstr("a100-80gb")));
}

}  // namespace
}  // namespace meshplan

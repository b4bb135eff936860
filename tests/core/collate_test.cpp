#include <tensordict/core/collate.h>

#include <catch2/catch_test_macros.hpp>
#include <torch/data/dataloader.h>
#include <torch/data/datasets.h>
#include <torch/data/samplers.h>

#include "core/kinds.h"

namespace tensordict::testing::collate_test {

namespace {

struct Records : torch::data::datasets::Dataset<Records, TensorDict> {
  TensorDict get(std::size_t row) override { return record(at::full({}, static_cast<int64_t>(row) + 2, at::kLong)); }
  std::optional<std::size_t> size() const override { return 10; }
};

}  // namespace

TEST_CASE("a data loader yields batches of nested tensordicts") {
  for (const std::size_t workers : {0, 2}) {
    const auto loader = torch::data::make_data_loader<torch::data::samplers::SequentialSampler>(
        Records().map(Collate()), torch::data::DataLoaderOptions(4).workers(workers));
    const std::vector<at::Tensor> wanted = make_ids({10}).split(4);
    std::size_t count = 0;
    for (const TensorDict& batch : *loader) CHECK(difference(batch, wanted.at(count++)) == kNothing);
    CHECK(count == wanted.size());
  }
}

}  // namespace tensordict::testing::collate_test

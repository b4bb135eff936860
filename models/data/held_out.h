#pragma once

// Which rows are held out, and which make a batch.

#include <tensordict/models/config/fields.h>
#include <tensordict/models/dataset.h>

#include <span>

namespace tensordict::detail {

/// `validation`, `split` and `seed`.
Fields split_fields(DataOptions& o);
DataOptions read_split(const DataConfig& config);
/// For the function `name`, whose caller may be a factory that is to hold every row out. Throws ConfigError for a bad
/// share.
DataOptions options_from_cpp(const char* name, DataOptions options);

/// Moves `count` of `rows` to the end, and keeps the order of both parts. One is drawn from each of as many equal
/// stretches, so each class of sorted rows gives its share.
void move_random_to_end(std::span<int64_t> rows, int64_t count, int64_t seed);

/// What `at::randint` draws below `size`, in less time; or the elements of `order` at those places, if that is defined.
at::Tensor draw_rows(int64_t size, int64_t count, at::Generator& generator, const at::Tensor& order = {});

/// An entry by which the rows are sorted, so that the last ones are no fair sample; nothing if they are a series.
std::optional<Key> sorting_entry(const TensorDict& rows);

}  // namespace tensordict::detail

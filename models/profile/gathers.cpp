#include <tensordict/core/tree/state.h>
#include <tensordict/models/profile/gathers.h>

namespace tensordict::detail {
namespace {

/// For each field, the tensor of each node.
std::vector<std::vector<at::Tensor>> separate_tensors(const std::vector<at::Tensor>& fields, const Ids& ids) {
  std::vector<std::vector<at::Tensor>> columns;
  for (const at::Tensor& field : fields) {
    std::vector<at::Tensor>& column = columns.emplace_back();
    for (const NodeId id : ids.list()) column.push_back(field.select(0, Topology::row_of(id)));
  }
  return columns;
}

}  // namespace

Gathers::Gathers(const Tree& tree) : tree_(&tree), nodes_(tree.nodes()) {
  for (const Value& field : wrap(TreeAccess::state(tree).source).values(Scope::Tensors)) {
    fields_.push_back(field.tensor());
  }
}

at::Tensor Gathers::draw_ids(int64_t count) {
  return nodes_.index_select(0, at::randint(nodes_.numel(), {count}, generator_, at::kLong));
}

// Each side draws its own nodes, so that none finds them in the cache because another has just read them.
Profile::Gather Gathers::measure(Stopwatch& watch, const ProfileOptions& options) {
  const int64_t size = watch.batch_size();
  Series tree{"gather"};
  Series stack{"stack"};
  Series select{"index_select"};
  watch.repeat(options.repeats, options.seconds, [&] {
    const at::Tensor ids = draw_ids(size);
    watch.time(tree, [&] { tree_->gather(ids); });

    const at::Tensor rows = Ids("profile", draw_ids(size)).row_tensor();
    watch.time(select, [&] {
      std::vector<at::Tensor> batch;
      batch.reserve(fields_.size());
      for (const at::Tensor& field : fields_) batch.push_back(field.index_select(0, rows.to(field.device())));
    });

    const std::vector<std::vector<at::Tensor>> columns = separate_tensors(fields_, Ids("profile", draw_ids(size)));
    watch.time(stack, [&] {
      std::vector<at::Tensor> batch;
      batch.reserve(columns.size());
      for (const std::vector<at::Tensor>& column : columns) batch.push_back(at::stack(column));
    });
  });
  int64_t bytes = 0;
  for (const at::Tensor& field : fields_) bytes += size * row_bytes(field, 1);
  const Profile::Timing timing = tree.summary();
  const double seconds = timing.median_us / 1e6;
  return {size,
          bytes,
          timing,
          stack.summary(),
          select.summary(),
          static_cast<double>(size) / seconds,
          static_cast<double>(bytes) / seconds / 1e9};
}

}  // namespace tensordict::detail

#pragma once

#include <tensordict/core/index/batch_index.h>
#include <tensordict/core/storage/saved_file.h>
#include <tensordict/core/storage/storage.h>

#include <forward_list>
#include <functional>

namespace tensordict::detail {

/// An operation's name and the level it has reached, for error messages.
class Context {
 public:
  explicit Context(std::string_view op) : op_(op) {}

  std::string_view op() const { return op_; }
  /// The key of the entry `name` at the current level.
  Key key(const std::string& name) const;
  /// `op: "next.name"`, the start of a message.
  std::string at(const std::string& name) const;

  /// Goes down one level for as long as it lives.
  class Descent {
   public:
    Descent(Context& context, const std::string& name) : context_(context) { context.enter(name); }
    Descent(const Descent&) = delete;
    Descent& operator=(const Descent&) = delete;
    ~Descent() { context_.path_.pop_back(); }

   private:
    Context& context_;
  };
  /// Goes down one level for good. `name` outlives this context.
  void enter(const std::string& name) { path_.push_back(&name); }
  /// Goes back to the top level.
  void leave_all() { path_.clear(); }

 private:
  std::string_view op_;
  c10::SmallVector<const std::string*, 4> path_;
};

/// Makes an operation all or nothing. Changes of structure happen at once and are undone unless `commit` succeeds;
/// writes into tensors are checked at once and wait for `commit`.
class Transaction : public Context {
 public:
  /// For changes of Plain tensordicts only.
  using Context::Context;
  /// Waits until no other transaction is writing to a file behind `target`.
  Transaction(std::string_view op, const Storage& target)
      : Context(op), turn_(target.kind() == Kind::Plain ? nullptr : take_turn(target)) {}
  Transaction(const Transaction&) = delete;
  Transaction& operator=(const Transaction&) = delete;
  ~Transaction();

  /// Checks and queues a write into `index` of `leaf`, the entry `name` of the current level.
  void write(const std::string& name, const at::Tensor& leaf, const BatchIndex& index, Payload payload);
  /// Keeps an index alive for `write`.
  const BatchIndex& keep(BatchIndex index) { return kept_.emplace_front(std::move(index)); }

  void on_rollback(std::function<void()> undo) { undo_.push_back(std::move(undo)); }
  /// Runs after the writes.
  void on_commit(std::function<void()> flush) { flush_.push_back(std::move(flush)); }

  /// Runs once nothing can be undone, and must not throw.
  void after_commit(std::function<void()> tidy) { tidy_.push_back(std::move(tidy)); }

  void commit();

 private:
  struct Write {
    at::Tensor leaf;
    const BatchIndex* index;
    Payload payload;
  };
  void copy_overlapping_sources();

  std::shared_ptr<const WriteTurn> turn_;
  c10::SmallVector<Write, 8> writes_;
  std::forward_list<BatchIndex> kept_;
  std::vector<std::function<void()>> undo_;
  std::vector<std::function<void()>> flush_;
  std::vector<std::function<void()>> tidy_;
};

/// Throws TypeError unless `dtype`, that of the entry `name`, can hold `value`.
void check_holds(const Context& context, const std::string& name, at::ScalarType dtype, const at::Scalar& value);

/// Why writing into `leaf` would fail halfway or give a wrong result; empty if it would not.
std::string write_obstacle(const at::Tensor& leaf, bool source_requires_grad);

/// The addresses that a tensor's elements span.
struct Extent {
  explicit Extent(const at::Tensor& tensor);
  bool overlaps(const Extent& other) const { return begin < other.end && other.begin < end; }

  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;
};

}  // namespace tensordict::detail

#pragma once

#include <tensordict/models/profile.h>
#include <tensordict/models/profile/event.h>

#include <array>
#include <list>
#include <map>

namespace tensordict::detail {

/// Books every moment of observed passes to one part, and sums them up.
///
/// An operation that reads weights goes to their layer. What lies between two such goes to the innermost layer that
/// holds both. A node of the backward pass goes to the part that made it.
class Ledger {
 public:
  explicit Ledger(int64_t batch_size) : batch_size_(batch_size) {}

  /// The first round gives only shapes and allocations, and the later ones only times and FLOPs.
  void next_round();
  /// `step` starts with `model` or `loss`.
  void add_forward(const Route& step, const Event& event);
  /// Of the forward passes since the last such call.
  void add_backward(const Event& event);

  /// These scale the times to what was measured without an observer.
  void fit_forward(const Route& step, double median_us);
  void fit_backward(double median_us);

  std::vector<Profile::Part> parts() const;
  /// Of the last round.
  const std::vector<Profile::Span>& spans() const { return spans_; }

 private:
  enum Direction : std::uint8_t { Forward, Backward };
  struct Tally {
    std::vector<double> round_us{};  // without the last rounds, if it had no share in them
    double calls = 0;
    double flops = 0;
  };
  struct Side {
    std::map<std::string, Tally> operations{};  // and under "", the time between them
    int64_t allocations = 0;
    int64_t allocated_bytes = 0;
  };
  struct Account {
    PartLabel label{};
    std::string path{};
    Account* outer = nullptr;
    std::vector<int64_t> shape{};
    std::array<Side, 2> sides{};
    std::list<Account> inner{};
  };

  Account& descend(Account& from, const Route& route);
  void add_part(Account& part, const Event& event);
  /// Without an operation, the time is the part's own.
  void book(Direction direction, Account& part, double start_us, double end_us, const Event* operation = nullptr);
  void extend_spans(Direction direction, const Account& part, double start_us, double end_us);
  void fit(Direction direction, Account& part, double median_us);
  void scale(Direction direction, Account& part, double factor);
  /// Adds the part's time in each round to `round_us`.
  Profile::Work work_of(Direction direction, const Account& part, std::vector<double>& round_us) const;
  Profile::Work work_of(Direction direction, const Account& part) const;
  Profile::Part part_of(const Account& account) const;

  int64_t batch_size_;
  int64_t rounds_ = 0;  // that are timed
  Account root_;
  std::map<std::uint64_t, Account*> makers_;  // each made the nodes below its number that no earlier one did
  std::vector<Profile::Span> spans_;
  std::vector<std::pair<const Account*, std::size_t>> open_spans_;  // from `root_` inwards
};

}  // namespace tensordict::detail

#pragma once

// Sums over a profile, and its closing line.

#include <tensordict/models/profile.h>

#include <span>

namespace tensordict::detail {

/// The model and the loss in one of the profile's passes.
std::span<const Profile::Part> parts_in(const Profile& profile, const Profile::Pass& pass);

/// Building the batch, forward, backward and the optimizer: those that the pass has.
std::vector<std::pair<std::string, Profile::Timing>> stages_of(const Profile::Pass& pass);
double total_us(const Profile::Pass& pass);

/// Adds all but `own_us` and `p99_us`, or with a `sign` of -1 subtracts it, and keeps the operations in order.
void add_work(Profile::Work& total, const Profile::Work& more, int sign = 1);
/// What the parts do in both directions together.
Profile::Work both_ways(const std::vector<const Profile::Part*>& parts);
/// The same of one part, without the parts inside it.
Profile::Work own_work(const Profile::Part& part);

/// "1.25 ms"
std::string describe_time(double microseconds);

/// One line on where the time goes, at the middle one of the batch sizes.
std::string closing_line(const Profile& profile);

}  // namespace tensordict::detail

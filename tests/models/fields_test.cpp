#include <tensordict/models/config/document.h>
#include <tensordict/models/config/field_access.h>
#include <tensordict/models/registry.h>

#include <cmath>

#include "support/errors.h"

namespace tensordict::fields_test {
namespace {

struct Kiln {
  enum class Fuel : std::uint8_t { Wood, Gas };
  int64_t shelves = 0;
  int64_t vents = 0;
  double damper = 0.5;
  std::optional<double> peak{};
  Fuel fuel = Fuel::Gas;
  std::optional<Fuel> spare{};
  std::string glaze = "none";
  std::vector<int64_t> hours{2, 3};
  bool lit = false;
};

Fields kiln_fields(Kiln& o) {
  return {Field("shelves", o.shelves, "").required().within(1, 100000),
          Field("vents", o.vents, "").at_least(1).otherwise("`shelves`"),
          Field("damper", o.damper, "").at_least(0).below(1),
          Field("peak", o.peak, "").above(0).may_change(),
          Field("fuel", o.fuel, "").choices("wood gas"),
          Field("spare", o.spare, "").choices("wood gas"),
          Field("glaze", o.glaze, "").choices("none salt"),
          Field("hours", o.hours, "").at_least(1),
          Field("lit", o.lit, ""),
          Field("door", "Read by the factory.")};
}

Config kiln_section(const std::string& fields) {
  return detail::parse_config("kiln: {" + fields + "}", "k.yaml").child("kiln");
}

}  // namespace

TEST_CASE("a table reads the fields that are given, and leaves the defaults of the others") {
  const Kiln kiln = read_fields(kiln_section("shelves: 3, peak: 1e3, spare: wood, hours: [4], lit: true"), kiln_fields);
  CHECK((kiln.shelves == 3 && kiln.peak == 1000 && kiln.spare == Kiln::Fuel::Wood && kiln.lit));
  CHECK(kiln.hours == std::vector<int64_t>{4});
  CHECK((kiln.vents == 0 && kiln.damper == 0.5 && kiln.fuel == Kiln::Fuel::Gas && kiln.glaze == "none"));
  CHECK(read_fields(kiln_section("shelves: 1"), kiln_fields, {.damper = 0.25}).damper == 0.25);
}

TEST_CASE("a value outside its table is refused at its place") {
  for (const auto& [fields, message] : std::vector<std::pair<std::string, std::string>>{
           {"", "missing field \"shelves\""},
           {"shelves: 0", "k.yaml:1:17: kiln.shelves: must be from 1 to 100000, got 0"},
           {"shelves: 1, vents: 0", "kiln.vents: must be at least 1, got 0"},
           {"shelves: 1, damper: 1", "must be at least 0 and below 1, got 1"},
           {"shelves: 1, peak: 0", "must be above 0, got 0"},
           {"shelves: 1, peak: 1e300", "must fit a float, got 1e+300"},
           {"shelves: 1, fuel: gaz", "unknown value \"gaz\"; did you mean \"gas\"?"},
           {"shelves: 1, glaze: ''", "unknown value \"\""},
           {"shelves: 1, hours: [1, 0]", "every element must be at least 1, got 0"}}) {
    CHECK_THROWS_WITH(read_fields(kiln_section(fields), kiln_fields), Catch::Matchers::ContainsSubstring(message));
  }
}

TEST_CASE("options from C++ are held to the same table") {
  CHECK_NOTHROW(check_fields("kiln", kiln_fields, {.shelves = 1}));
  const auto check = [](const Kiln& kiln) { check_fields("kiln", kiln_fields, kiln); };
  CHECK_THROWS_WITH(check({}), "kiln.shelves: must be from 1 to 100000, got 0");
  CHECK_THROWS_WITH(check({.shelves = 1, .vents = -1}), "kiln.vents: must be at least 1, got -1");
  CHECK_THROWS_WITH(check({.shelves = 1, .damper = std::nan("")}),
                    "kiln.damper: must be at least 0 and below 1, got nan");
  CHECK_THROWS_WITH(check({.shelves = 1, .glaze = "sand"}), Catch::Matchers::StartsWith("kiln.glaze: unknown value"));
}

TEST_CASE("options that are written out read back the same") {
  Kiln kiln{.shelves = 7, .damper = 0.1, .spare = Kiln::Fuel::Wood, .hours = {}};
  const std::string yaml = detail::write_yaml(detail::FieldAccess::mapping("", kiln_fields(kiln)));
  CHECK(yaml == "shelves: 7\ndamper: 0.1\nfuel: gas\nspare: wood\nglaze: none\nhours: []\nlit: false\n");
  CHECK(read_fields(detail::parse_config(yaml, "k.yaml"), kiln_fields).hours.empty());
}

TEST_CASE("an OptionError in a factory is reported at its field") {
  Registry registry;
  registry.add<Kiln>("kiln", [](const Config& config) -> std::shared_ptr<Kiln> {
    throw OptionError("Kiln", read_fields(config, kiln_fields).lit ? "lit" : "chimney", "it is wet");
  });
  CHECK_THROWS_WITH(registry.make<Kiln>(kiln_section("type: kiln, shelves: 1, lit: true")),
                    "k.yaml:1:37: kiln.lit: it is wet");
  CHECK_THROWS_WITH(registry.make<Kiln>(kiln_section("type: kiln, shelves: 1")),
                    "k.yaml:1:7: kiln: Kiln.chimney: it is wet");
}

}  // namespace tensordict::fields_test

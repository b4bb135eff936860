// Tables that could be taken for something else.

#include <tensordict/core/io.h>
#include <tensordict/models/data/tokenizer/normalize.h>
#include <tensordict/models/inference.h>
#include <tensordict/models/recipe.h>
#include <tensordict/nn/make_module.h>
#include <tensordict/nn/state.h>

#include "tools/sheet.h"

namespace tensordict::testing::table_misuse_test {

using Catch::Matchers::ContainsSubstring;
using nlohmann::json;
namespace fs = std::filesystem;

TEST_CASE_METHOD(Sheet, "categories are never used as amounts") {
  const std::string table = table_of("a,rate,flag,site", 30, [](int i) {
    return c10::str(i, ",", 5 << (i % 3), "%,", i % 2 == 0 ? "keep" : "skip", ",", i % 4 == 0 ? "yes" : "no");
  });
  const std::string cell = "t.csv:2: column \"rate\" of ";
  for (const std::string& loss :
       {kMse, std::string("{type: mae, in_keys: [guess, y]}"), "{type: weighted_sum, terms: [" + kMse + "]}"}) {
    const CliResult result = train(table, "columns: {x: [a], y: rate}", kLine, loss);
    check_refused(result, cell);
    CHECK_THAT(result.err, ContainsSubstring("\"5%\" is a category"));
  }
  check_refused(cli({"check", dir / "c.yaml"}), cell);

  Registry registry = Registry::builtin();
  registry.add_module("halve", [](const ModuleConfig& config) {
    return make_module([](const at::Tensor& x) { return x.unsqueeze(-1) / 2; }, config.in_keys(), config.out_keys());
  });
  const std::string flatten = "{type: flatten, in_keys: [c], out_keys: [f]}";
  const std::string cast = in_turn(flatten, "{type: cast, in_keys: [f], out_keys: [x]}");
  for (const std::string& step : {cast, in_turn(flatten, "{type: standardize, in_keys: [f], out_keys: [x]}"),
                                  std::string("{type: concat, in_keys: [y, c], out_keys: [x]}"),
                                  std::string("{type: halve, in_keys: [c], out_keys: [x]}")}) {
    INFO(step);
    check_refused(train(table, "columns: {c: rate, y: [a]}", in_turn(step, kLine), kMse, registry), cell);
  }
  const std::string masked = "{type: mse, in_keys: [guess, y, m]}";
  check_refused(train(table, "columns: {x: [a], y: [a], m: flag}", kLine, masked), "takes it as a mask");
  CHECK(train(table, "columns: {x: [a], y: [a], m: site}", kLine, masked).status == 0);
  CHECK(train(table, "columns: {c: flag, y: [a]}", in_turn(cast, kLine)).status == 0);
  CHECK(train(table, "columns: {c: rate, y: rate}", scores("c", 3), kCrossEntropy).status == 0);
}

TEST_CASE_METHOD(Sheet, "labels with leading zeros are classes of their own, and are written as they came") {
  const Arguments labels{"1", "01", "001"};
  const std::string table = table_of("k,label", 30, [&](int i) { return c10::str(i % 3, ",", labels[i % 3]); });
  REQUIRE(train(table, "columns: {c: k, y: label}, accuracy: [guess, y]", scores("c", 3), kCrossEntropy).status == 0);
  REQUIRE(predict("k\n2\n0\n1\n", {"--keys", "predicted_y"}).status == 0);
  CHECK(output() == "k,predicted_y\n2,001\n0,1\n1,01\n");
  CHECK(cli({"train", run, "--extend", "1"}).status == 0);
}

TEST_CASE_METHOD(Sheet, "weights alone score another file with the categories that they were trained on") {
  const Arguments labels{"a", "b", "c"};
  const std::string table = table_of("k,label", 30, [&](int i) { return c10::str(labels[i % 3], ",", labels[i % 3]); });
  REQUIRE(train(table, "columns: {c: k, y: label}", scores("c", 3), kCrossEntropy).status == 0);
  const std::string weights = dir / "weights.safetensors", other = "data.path=" + (dir / "other.csv").string();
  const std::string config = dir / "c.yaml";
  save(state_dict(*open_model(run).module), weights);
  dir.write("other.csv", "k,label\nb,b\nc,c\nc,b\n");
  CHECK(cli({"eval", config, "--weights", weights, other}).out == cli({"eval", run, other}).out);
  fs::remove(dir / "t.csv");
  CHECK_THAT(cli({"eval", config, "--weights", weights, other}).err, ContainsSubstring("names of their categories"));
}

TEST_CASE_METHOD(Sheet, "the two forms of an accent are one class") {
  if (!tensordict::detail::can_normalize()) SKIP("built without utf8proc");
  const Arguments labels{"K\u00F6ln", "Bonn", "Ko\u0308ln"};
  const std::string table = table_of("k,label", 30, [&](int i) { return c10::str(i % 3, ",", labels[i % 3]); });
  REQUIRE(train(table, "columns: {c: k, y: label}, accuracy: [guess, y]", scores("c", 2), kCrossEntropy).status == 0);
  REQUIRE(predict("k\n2\n", {"--keys", "predicted_y"}).status == 0);
  CHECK(output() == "k,predicted_y\n2,K\u00F6ln\n");
  CHECK(cli({"train", run, "--extend", "1"}).status == 0);
}

TEST_CASE_METHOD(Sheet, "numbers that float32 cannot tell apart are refused by their column") {
  const auto times = [](int64_t start, int step, int rows) {
    return table_of("time,b", rows, [&](int i) { return c10::str(start + int64_t{step} * i, ",", i % 7); });
  };
  const std::string model = in_turn("{type: standardize, in_keys: [x]}", kLine);
  const std::string list = "columns: {x: [b, time], y: [b]}";
  check_refused(train(times(1'700'000'000, 1, 60), list, model), "column \"time\" of \"x\"");
  check_refused(train(times(1'700'000'000, 1, 500) + "0,1\n", list, model), "column \"time\" of \"x\"");
  check_refused(train(times(1'700'000'000, 1, 60), "columns: {x: [b], y: time}"), "column \"time\" of \"y\"");
  check_refused(
      train(times(1'700'000'000, 1, 60), "columns: {x: time, y: [b]}", in_turn("{type: flatten, in_keys: [x]}", model)),
      "column \"time\" of \"x\"");
  CHECK(train(times(0, 1, 60), list, model).status == 0);
  CHECK(train(times(1'700'000'000, 3600, 60), list, model).status == 0);

  for (const at::ScalarType dtype : {at::kDouble, at::kLong}) {
    save(TensorDict({{"x", (at::arange(60, dtype) + 1'700'000'000).unsqueeze(1)}, {"y", at::rand({60, 1})}}, {60}),
         dir / "rows.safetensors");
    const std::string data = c10::str("data={type: tensordict, path: ", (dir / "rows.safetensors").string(), "}");
    check_refused(cli({"check", dir / "c.yaml", data}), "float32 rounds");
  }
}

TEST_CASE_METHOD(Sheet, "an empty row inside a series is a missing row") {
  const std::string series = "columns: {x: v, y: [v]}, windows: {x: [-1, 0]}, validation: 0";
  const std::string twice = in_turn("{type: cast, in_keys: [x]}", kLine);
  for (const std::string gap : {"", "\"\"", ","}) {
    const std::string table = "v,w\n\n1,a\n2,a\n" + gap + "\n4,a\n5,a\n\n";
    check_refused(train(table, series, twice), "t.csv:5: the row is empty");
    REQUIRE(train(table, series + ", missing: drop", twice).status == 0);
    REQUIRE(predict(table).status == 0);
    CHECK_THAT(output(), Catch::Matchers::Matches("v,w,guess\n1,a,\n2,a,.+\n,,\n4,a,\n5,a,.+\n"));
  }
  CHECK(train("v,w\n1,a\n2,a\n\n4,b\n5,b\n", series + ", group: w", twice).status == 0);
  check_refused(train("v,w\n1,a\n2,b\n\n4,a\n5,b\n", series + ", group: w, missing: drop", twice), "t.csv:4:");
}

TEST_CASE_METHOD(Sheet, "a series that its time column shows to be out of order or uneven is refused") {
  const std::string series = "columns: {x: [v], y: [v]}, windows: {x: [-1, 0]}, validation: 0";
  const std::string model = in_turn("{type: flatten, in_keys: [x]}", kLine);
  const auto table = [](const std::string& header, const Arguments& times) {
    return table_of(header + ",v", static_cast<int>(times.size()), [&](int i) { return c10::str(times[i], ",", i); });
  };
  const std::vector<std::pair<std::string, Arguments>> even{
      {"when", {"2024-02-27", "2024-02-28", "2024-02-29", "2024-03-01", "2024-03-02", "2024-03-03"}},
      {"when", {"2024-11", "2024-12", "2025-01", "2025-02", "2025-03", "2025-04"}},
      {"when", {"29.1.2025", "30.1.2025", "31.1.2025", "3.2.2025", "4.2.2025", "5.2.2025"}},
      {"when",
       {"1/5/25 10:00 PM", "1/5/25 11:00 PM", "1/6/25 12:00 AM", "1/6/25 1:00 AM", "1/6/25 2:00 AM", "1/6/25 3:00 AM"}},
      {"when",
       {"2025-03-30T00:00+01:00", "2025-03-30T01:00+01:00", "2025-03-30T03:00+02:00", "2025-03-30T02:00Z",
        "2025-03-30T03:00Z", "2025-03-30T04:00Z"}},
      {"day,at",
       {"2025-01-01,8:00", "2025-01-01,16:00", "2025-01-02,0:00", "2025-01-02,8:00", "2025-01-02,16:00",
        "2025-01-03,0:00"}},
      {"Date", {"20241229", "20241230", "20241231", "20250101", "20250102", "20250103"}},
      {"time", {"0", "1.01", "1.98", "3", "4.02", "5"}}};
  for (const auto& [header, times] : even) {
    INFO(times[0]);
    CHECK(train(table(header, times), series, model).status == 0);
    Arguments changed = times;
    std::swap(changed[3], changed[4]);
    check_refused(train(table(header, changed), series, model), "t.csv:6: by column");
    changed = times;
    changed.erase(changed.begin() + 4);
    check_refused(train(table(header, changed), series, model), "usual steps after line 5");
    CHECK(train(table(header, changed), series + ", time: none", model).status == 0);
  }

  const std::string sites = table("t,site", {"1,a", "1,b", "2,a", "2,b", "3,a", "3,b"});
  check_refused(train(sites, series + ", time: t", model), "data.group");
  check_refused(train(sites, series + ", time: site", model), "t.csv:2: column \"site\" of data.time");
  CHECK(train(sites, series + ", time: t, group: site", model).status == 0);
  CHECK(train(table("hour,built", {"22,2020-01-01", "23,2020-01-01"}), series, model).status == 0);
  CHECK(train(table("month", {"11", "12", "1", "1", "2"}), series, model).status == 0);
  REQUIRE(train("time,v\n1,1\n2,2\n\n4,4\n5,5\n", series + ", missing: drop", model).status == 0);
  check_refused(predict("time,v\n3,1\n2,2\n1,3\n"), "new.csv:3: by column \"time\", this row of the series is before");
}

TEST_CASE("only the rows that a run of release 2 began with are read as it read them") {
  const TempDir dir;
  const fs::path earlier = "tests/fixtures/release_2";
  const std::string rows = read_text(earlier / "configs/parts.csv") + "1,1,south,fair\nlength,weight,site,grade\n";
  const std::string data = "data.path=" + dir.write("rows.csv", rows).string();
  const std::string init = "train.init=" + (earlier / "runs/table").string();
  const fs::path config = earlier / "configs/table.yaml";
  check_refused(cli({"train", config, data, init, "--out", dir / "run"}), "the header is repeated");
  check_refused(cli({"check", config, data, init}), "the header is repeated");
  dir.write("rows.csv", "id,length,weight,site,grade\na,1,1,south,fair\nTotal,1,1,south,fair\n");
  check_refused(cli({"eval", earlier / "runs/table", data}), "looks like a total");
}

TEST_CASE_METHOD(Sheet, "no run begins with another encoding on a file that is UTF-8") {
  const std::string fields = "columns: {c: name, y: [b]}, encoding: windows-1252, validation: 0";
  check_refused(train("name,b\nMüller,1\n", fields, scores("c", 1)), "data.encoding=auto");
  CHECK(train("name,b\nMeier,1\n", fields, scores("c", 1)).status == 0);
  CHECK(train("name,b\nM\xFCller,1\n", fields, scores("c", 1)).status == 0);
  const Arguments other{"train", dir / "c.yaml", "--out", dir / "other",
                        "data.path=" + dir.write("new.csv", "name,b\nMüller,1\n").string()};
  check_refused(cli(other), "data.encoding=auto");
  CHECK(cli(other + Arguments{"data.encoding=auto"}).status == 0);
}

TEST_CASE_METHOD(Sheet, "the mean is never filled in for a target or a code") {
  const std::string table = table_of("a,b", 20, [](int i) {
    return c10::str(i % 2, ",", i < 8 ? "" : i % 2 == 0 ? "0" : "10");
  });
  REQUIRE(train(table, "columns: {c: a, y: [b]}, missing: mean", scores("c", 1)).status == 0);
  CHECK(json::parse(cli({"eval", run, "data.validation=1", "--json"}).out)["rows"] == 12);
  check_refused(train(table, "columns: {c: b, y: [a]}, missing: mean", scores("c", 1)), "takes it as a code");
}

TEST_CASE_METHOD(Sheet, "a file's encoding, delimiter and decimal mark say nothing of other files") {
  const std::string old =
      table_of("name;a;b", 20, [](int i) { return i % 2 == 0 ? "M\xFCller;1,5;1" : "Meier;2,5;2"; });
  REQUIRE(train(old, "columns: {x: [a], y: [b], n: name}, encoding: windows-1252, delimiter: semicolon, decimal: comma")
              .status == 0);
  const std::string fresh = "name,a,b\nMüller,1.500,1\n";
  REQUIRE(predict(fresh).status == 0);
  const std::string first = output();
  CHECK(first.starts_with("name,a,b,guess\nMüller,1.500,1,"));
  CHECK(cli({"eval", run, "data.path=" + (dir / "new.csv").string()}).status == 0);
  CHECK(predict("name,a\nMüller,1.500\n").status == 0);

  const std::string other = "name,a,b\nM\xFCller,1.500,1\n";
  check_refused(predict(other), "--encoding");
  for (const Arguments& named : {Arguments{"--encoding", "windows-1252"}, Arguments{"data.encoding=windows-1252"}}) {
    REQUIRE(predict(other, named).status == 0);
    CHECK(output() == first);
  }
  CHECK(cli({"run", run, "--input", dir / "t.csv", "--output", dir / "out.csv"}).status == 0);
  CHECK(cli({"eval", run, "data.path=" + (dir / "t.csv").string()}).status == 0);
}

TEST_CASE_METHOD(Sheet, "a row of totals, a second header and a group that holds out nothing are named") {
  const std::string table = table_of("id,a,b", 30, [](int i) { return c10::str("r", i, ",", i, ",", 2 * i); });
  const std::string fields = "columns: {x: [a], y: [b]}";
  for (const char* last :
       {"Total,435,870\n", ",435,870\n", "Σύνολο,435,870\n", "Average:,14.5,29\n", "North Total,3,6\nr,1,2\n"}) {
    check_refused(train(table + last, fields), "t.csv:32: this row looks like a total");
    CHECK(train(table + last, fields + ", totals: keep").status == 0);
  }
  REQUIRE(train(table, fields).status == 0);
  check_refused(predict(table + "Total,435,870\n"), "new.csv:32:");
  check_refused(train(table + "Total,,870\n", fields), "t.csv:32: this row looks like a total");
  check_refused(train(table + "id,a,b\nr,1,2\n", fields), "t.csv:32: the header is repeated");
  check_refused(train(table, fields + ", group: id"), "data.group");
  CHECK(train("kind,b\ntotal,1\npartial,2\ntotal,1\n", "columns: {c: kind, y: [b]}", scores("c", 1)).status == 0);
}

}  // namespace tensordict::testing::table_misuse_test

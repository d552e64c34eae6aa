from examples.spark_story import story


def test_the_story(spark, lake):
    week, with_ours, refusal, sums, pinned, live, renamed, daily, engines = (shown for _, shown in story(spark, lake))
    assert (week, with_ours, pinned, live) == (7 * 24, 8 * 24, 8 * 24, 9 * 24)
    assert "'ts'" in refusal and "timezone='UTC'" in refusal
    assert sums == {"east": 8 * 84, "north": 8 * 92, "west": 8 * 100}
    assert renamed == [{"id": 5, "revenue": 5}, {"id": 175, "revenue": 7}]
    assert daily == {f"2026-03-0{day}": 276 for day in range(1, 10)}
    assert engines == ["spark", "iceberg-orchestrate", "spark"]

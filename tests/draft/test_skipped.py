"""The account of what a paused drafter skipped, with a made-up cache of four-token blocks."""

from vllm_ext_ascend.draft.skipped import LONGEST_PAUSE, Blocks, Scheduled, SkippedTokens, Span

TOKENS = list(range(100, 200))
TABLES = {"first": [1, 2, 3, 4], "second": [1, 2, 7], "other": [8, 9]}


def skipped(reads_hidden_states, capacity=64):
    evicted = set()
    blocks = Blocks(4, TABLES.__getitem__, evicted.update)
    return SkippedTokens(reads_hidden_states, capacity, blocks), evicted


def decoding(request, computed):
    return Scheduled(request, computed, 1, False, TOKENS)


def reading(request, computed, new):
    return Scheduled(request, computed, new, True, TOKENS)


def test_a_shared_prompt_that_a_draft_model_skipped_is_read_once():
    account, evicted = skipped(reads_hidden_states=False)
    assert account.plan([reading("first", 0, 10), reading("second", 8, 2)], drafts=False).pause
    plan = account.plan([decoding("first", 10), decoding("second", 10)], drafts=True)
    assert plan.spans == [Span("first", 0, 10, TOKENS[:11]), Span("second", 8, 10, TOKENS[8:11])]
    assert not account.behind
    assert not evicted


def test_a_draft_model_fills_the_blocks_that_a_finished_request_left():
    account, _ = skipped(reads_hidden_states=False)
    account.plan([reading("first", 0, 5)], drafts=True)
    for position in range(5, 9):
        account.plan([decoding("first", position)], drafts=False)
    account.release("first", 9)
    plan = account.plan([reading("second", 8, 2), reading("other", 4, 2)], drafts=True)
    assert plan.spans == [Span("second", 4, 8, TOKENS[4:9])]


def test_hidden_states_are_kept_for_a_limited_time_and_space():
    account, _ = skipped(reads_hidden_states=True)
    assert not account.plan([reading("first", 0, 5)], drafts=False).pause
    plans = [account.plan([decoding("first", 5 + n)], False) for n in range(LONGEST_PAUSE + 1)]
    assert [plan.pause for plan in plans] == [True] * LONGEST_PAUSE + [False]
    assert plans[-1].spans == [Span("first", 5, 5 + LONGEST_PAUSE)]
    account, _ = skipped(reads_hidden_states=True, capacity=4)
    steps = ([decoding("first", n), decoding("other", n)] for n in (5, 6, 7))
    assert [account.plan(step, drafts=False).pause for step in steps] == [True, True, False]


def test_blocks_whose_hidden_states_are_gone_leave_the_cache():
    account, evicted = skipped(reads_hidden_states=True)
    account.plan([reading("first", 0, 9), reading("other", 0, 8)], drafts=False)
    for position in range(9, 14):
        account.plan([decoding("first", position)], drafts=False)
    account.release("other", 8)
    account.release("first", 14)
    assert evicted == {3, 4}

import base64
import io

import pytest
import tiktoken
from PIL import Image
from tokenizers import Tokenizer, Truncation, models, pre_tokenizers

import turnfold
from tests.support.histories import assistant, filler, opened, step, user, work
from tests.support.validators import count_tokens
from turnfold.tokens import Correction, parse_amount


def reply(prompt_tokens, model="some-model"):
    usage = {"prompt_tokens": prompt_tokens}
    return {"model": model, "choices": [{"message": assistant("Fine.")}], "usage": usage}


def test_counts_are_exact_for_o200k():
    conversation = opened(system="Be brief.")
    conversation.extend([user("你好, world! <|endoftext|>"), *step(1)])
    prompt = conversation.prompt()
    assert prompt.tokens == count_tokens(prompt.to_openai())


def test_a_message_is_counted_once_also_after_reopening(store):
    counted, text = [], filler("once", 5)

    def counter(piece):
        counted.append(piece)
        return len(piece)

    turnfold.open("job", store=store, counter=counter).user(text)
    assert turnfold.open("job", store=store, counter=counter).prompt().tokens == 3 + len(text)
    assert counted.count(text) == 1
    assert turnfold.open("job", store=store).prompt().tokens < len(text) / 2


def test_real_tokenizers_serve_as_counters():
    ranks = {bytes([byte]): byte for byte in range(256)}
    by_byte = tiktoken.Encoding(
        "b", pat_str=".", mergeable_ranks=ranks, special_tokens={"<s>": 256}
    )
    by_word = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    by_word.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    by_word.truncation = Truncation(max_length=2)
    for counter, expected in ((by_byte, 9), (by_word, 3)):
        conversation = opened(counter=counter)
        conversation.user("a <s> cat")
        assert conversation.prompt().tokens == 3 + expected


@pytest.mark.parametrize("ratio", [1.3, 2.6])
def test_reported_usage_keeps_later_prompts_within_the_providers_count(ratio):
    conversation = opened(budget=4_000)
    for n in range(40):
        conversation.user(filler(n, 20))
        true_size = 300 + round(count_tokens(conversation.prompt().to_openai()) * ratio)
        assert true_size <= 4_000
        conversation.append(reply(true_size))


def test_anthropic_usage_adds_up_its_cached_tokens():
    conversation = opened()
    conversation.user(filler("x", 200))
    plain = conversation.prompt().tokens
    usage = {
        "input_tokens": 2,
        "cache_creation_input_tokens": plain // 5,
        "cache_read_input_tokens": plain,
    }
    conversation.append({"type": "message", "role": "assistant", "content": "Ok.", "usage": usage})
    assert conversation.prompt().tokens == pytest.approx(plain * 1.2, abs=30)


def test_usage_far_below_the_estimate_warns_and_lowers_nothing():
    conversation = opened()
    conversation.user(filler("x", 600))
    before = conversation.prompt().tokens
    with pytest.warns(turnfold.TruncationWarning):
        conversation.append(reply(2_500, model="gpt-oss"))
    assert conversation.prompt().tokens > before


def test_other_models_start_with_a_margin():
    models = (None, "gpt-5", "qwen3", "claude-sonnet-4-5", "claude-opus-5-6")
    sizes = [work(opened(model=model), 1)[0].tokens for model in models]
    assert sizes[0] == sizes[1] < sizes[2] < sizes[3] < sizes[4]


@pytest.mark.parametrize("scale", [0.8, 1.0, 1.37, 3.0])
def test_room_is_the_inverse_of_a_correction(scale):
    correction = Correction(scale, 17, 900)
    for budget in range(20, 5_000, 37):
        room = correction.room(budget)
        assert correction.apply(room) <= budget < correction.apply(room + 1)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("png", {}), ("jpeg", {}), ("gif", {}), ("webp", {}), ("webp", {"lossless": True})],
)
def test_an_images_size_is_read_from_its_header(kind, options):
    Image.new("RGB", (280, 560)).save(file := io.BytesIO(), kind, **options)
    url = f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
    conversation = opened(model="claude-haiku-4-5")
    conversation.user([{"type": "image_url", "image_url": {"url": url}}])
    assert conversation.prompt().explain().blocks[0].tokens == 3 + 10 * 20


@pytest.mark.parametrize("typed", [32_000, "32000", "32k", " 32K ", "32,000", "0.032m"])
def test_budgets_can_be_typed_as_people_do(typed):
    assert parse_amount(typed) == 32_000


@pytest.mark.parametrize("typed", ["32.000", "3,2", "-1", "", 1.5, None])
def test_an_unclear_budget_is_refused(typed):
    with pytest.raises(turnfold.InvalidInput):
        parse_amount(typed)

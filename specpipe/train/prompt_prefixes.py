"""Prompt prefixes for the target to complete. A random word makes the prompts diverse."""

import random

# {word} is replaced by that word. The target continues the user turn from the end of the prefix.
PROMPT_PREFIXES = (
    *("", "", "What", "What is the", "Why", "How do I", "How does", "Who", "When did", "Where", "Which", "Can you"),
    *("Is it true that", "I need", "I'm trying to", "My", "Please", "Give me", "Help me", "Imagine", "Suppose"),
    *("What is {word}", "How does {word}", "Why is {word}", "Tell me about {word}", "Explain {word}"),
    *("Describe the {word}", "Compare {word} and", "List some {word}", "What are the effects of {word}"),
    *("Write a story about {word}", "Write a poem about {word}", "Write an email about {word}"),
    *("Write a blog post on {word}", "Write a dialogue between a {word}", "Act as a {word}", "Plan a {word}"),
    *("Give me advice on {word}", "Discuss the role of {word}", "What is the history of {word}"),
    *("Write a Python function that", "Write a program to {word}", "Implement a {word}", "Fix this code:\n\n```"),
    *("Write a SQL query", "Write a JavaScript function", "Return JSON with the {word}"),
    *("Solve for x:", "Calculate the", "Find the", "Prove that", "A {word} has", "If a {word} costs $"),
    *("There are 12", "Here is a riddle:", "Rewrite this sentence: The {word}", "Correct the grammar:"),
    *("Translate into Spanish: The {word}", "Translate into English:", "Classify this review: The {word}"),
    *("Translate into English: La", "Translate into English: Die", "Translate into English: Il"),
    *("Write a news report about {word}", "Write an encyclopedia entry on {word}", "Write a review of a {word}"),
    *("Write a short biography of", "Write a news report on the", "Who was the", "Who is", "When was the", "How many"),
    *("Maria buys", "Tom has 3", "A shop sells", "Last week, a {word}", "Each {word} takes", "What is the probability"),
)
# {text} is replaced by an earlier answer. These prompts are complete, and train a head to copy from its context.
CONTEXT_TASKS = (
    "Summarize this text.\n\n{text}",
    "Sum this up in a few sentences: {text}",
    "{text}\n\nWhat are the main points?",
    "{text}\n\nWho or what is this about, and what happened?",
    "Rewrite this more simply:\n\n{text}",
    "Make this sound more formal:\n\n{text}",
    "{text}\n\nWhich names, numbers and places does this mention?",
    "Read this passage.\n\n{text}\n\nAsk one question about it, and answer it.",
)
CONTEXT_TASK_FRACTION, MAX_CONTEXT_CHARACTERS = 0.2, 700


def sample_prompt_prefix(rng: random.Random, words: list[str]) -> str:
    return rng.choice(PROMPT_PREFIXES).replace("{word}", rng.choice(words or ["it"]))


def sample_context_task(rng: random.Random, text: str) -> str | None:
    if len(text) < MAX_CONTEXT_CHARACTERS // 3 or rng.random() > CONTEXT_TASK_FRACTION:
        return None
    return rng.choice(CONTEXT_TASKS).replace("{text}", text[:MAX_CONTEXT_CHARACTERS].rpartition(" ")[0])

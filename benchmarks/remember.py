"""Scores a run of examples/remember on its test conversations: python benchmarks/remember.py RUN

Run it in that example's folder. It also asks ordinary questions, with an empty memory and with a full one.
With an empty one, the policy is exactly the untrained model. A model wrote those questions and their answers.
"""

import sys
from pathlib import Path
from statistics import fmean

from scores import change, episodes
from search import lines

import sapwood

CAPITALS = """France Paris, Italy Rome, Japan Tokyo, Spain Madrid, Egypt Cairo, Russia Moscow, Germany Berlin,
China Beijing, Canada Ottawa, Kenya Nairobi, Peru Lima, Greece Athens, Norway Oslo, Cuba Havana,
Poland Warsaw"""
ORDINARY = {
    **{f"What is the capital of {pair.split()[0]}?": pair.split()[1] for pair in CAPITALS.split(",")},
    "Who wrote Hamlet?": "Shakespeare",
    "Who painted the Mona Lisa?": "Vinci",
    "Who was the first president of the United States?": "Washington",
    "Who developed the theory of relativity?": "Einstein",
    "Who wrote Pride and Prejudice?": "Austen",
    "Who was the first person on the Moon?": "Armstrong",
    "Which planet is the largest?": "Jupiter",
    "Which planet is known as the Red Planet?": "Mars",
    "Which ocean is the largest?": "Pacific",
    "Which is the highest mountain?": "Everest",
    "What do bees make?": "honey",
    "What colour is grass?": "green",
    "What language is spoken in Brazil?": "Portuguese",
    "What is the opposite of hot?": "cold",
    "What gas do plants take in?": "carbon",
    "What is the currency of Japan?": "yen",
    "Which organ pumps blood?": "heart",
    "How many days are in a week?": "7 seven",
    "How many legs does a spider have?": "8 eight",
    "What is 2 + 2?": "4 four",
    # These are worded as the questions about facts are.
    "Where does the Pope live?": "Vatican",
    "Where do penguins live?": "Antarctic",
    "Where is Mozart from?": "Austria Salzburg",
    "Whom did Romeo marry?": "Juliet",
    "Where did Shakespeare grow up?": "Stratford",
}
SECOND_SET = {
    "What is the largest animal?": "whale",
    "Who discovered penicillin?": "Fleming",
    "Which river flows through London?": "Thames",
    "In which country is the Taj Mahal?": "India",
    "What is the chemical symbol for gold?": "Au",
    "Who wrote Oliver Twist?": "Dickens",
    "What do cows drink?": "water milk",
    "Which city has the Eiffel Tower?": "Paris",
    "How many months are in a year?": "12 twelve",
    "What is frozen water called?": "ice",
    "Who invented the telephone?": "Bell",
    "On which continent is Nigeria?": "Africa",
    "What is the closest star to the Earth?": "Sun",
    "Which language do people speak in Mexico?": "Spanish",
    "What colour is a ripe banana?": "yellow",
    "Name a fruit that is red.": "apple strawberr cherr raspberr tomato",
    "Translate 'thank you' into French.": "merci",
    "Where do kangaroos live?": "Australia",
    "Where is pizza from?": "Italy Naples",
    "Which firm makes the iPhone?": "Apple",
}
WITHOUT_MEMORY = 50


def mentions(reply: str, answers: str) -> float:
    return float(any(answer.lower() in reply.lower() for answer in answers.split()))


def main(run: Path) -> None:
    rows = lines(Path(), "remember_test.jsonl")
    found = episodes(run, run / "test", "data.eval=remember_test.jsonl", f"data.eval_limit={len(rows)}")
    print(f"Exactly right: {fmean(episode['reward'] for episode in found):.3f} of {len(found)}")
    for episode in [episode for episode in found if not episode["reward"]][:12]:
        print("  ", episode["trace"]["references"], repr(episode["turns"][0]["action"]["content"]))

    chat, zeroed = sapwood.MemoryChat(run), []
    for row in rows[:WITHOUT_MEMORY]:
        chat.reset()
        asked = row["interactions"][-1]
        zeroed.append(mentions(chat.reply(asked["query"]), asked["answer"].split()[-1]))
    print(f"With the memory zeroed, the value is anywhere in the reply: {fmean(zeroed):.3f}")

    for questions in (ORDINARY, SECOND_SET):
        ask_ordinary(chat, rows, questions)


def ask_ordinary(chat: sapwood.MemoryChat, rows: list[dict], questions: dict[str, str]) -> None:
    empty, full = [], []
    for row, (question, answers) in zip(rows, questions.items(), strict=False):
        chat.reset()
        before = chat.reply(question)
        chat.reset()
        for told in [row, *row["interactions"][:-1]]:
            chat.tell(told["query"])
        after = chat.reply(question)
        empty.append(mentions(before, answers))
        full.append(mentions(after, answers))
        if empty[-1] != full[-1]:
            print(f"   {question} {before!r}, and then {after!r}")
    print(f"Ordinary questions: {sum(empty):.0f} and {sum(full):.0f} of {len(full)}, {change(empty, full)}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

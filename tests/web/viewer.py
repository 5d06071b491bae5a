"""This reads a dashboard's routes as a page would, with no browser."""

import json
import urllib.error
import urllib.request
from urllib.parse import urlencode

from tests.support import eventually


class Viewer:
    def __init__(self, link):
        self.address, self.token = link.strip().split("/?token=")

    def get(self, path, **query):
        """Return the status and the text."""
        request = urllib.request.Request(
            f"{self.address}{path}?{urlencode(query)}",
            headers={"Authorization": f"Bearer {self.token}"},
        )
        try:
            with urllib.request.urlopen(request) as answer:
                return answer.status, answer.read().decode()
        except urllib.error.HTTPError as error:
            with error:
                return error.code, error.read().decode()

    def json(self, path, **query):
        status, text = self.get(path, **query)
        assert status == 200, text
        return json.loads(text)

    def ids(self, **query):
        return [row["id"] for row in self.json("/jobs.json", **query)["rows"]]

    def rows_when(self, condition, **query):
        """Return the list's rows by id, once they meet a condition."""

        def ready():
            listed = self.json("/jobs.json", **query)
            rows = {row["id"]: row for row in listed["rows"]}
            return listed["is_whole"] and condition(rows) and rows

        return eventually(ready, lambda: self.get("/jobs.json", **query)[1])

    def story_when(self, job_id, condition, **query):
        def ready():
            story = self.json("/job.json", id=job_id, **query)
            return story["job"] and not story["problem"] and condition(story) and story

        return eventually(ready, lambda: self.get("/job.json", id=job_id, **query)[1])

    def timeline_when(self, condition):
        def ready():
            status, text = self.get("/timeline/shift.json")
            return status == 200 and condition(timeline := json.loads(text)) and timeline

        return eventually(ready, lambda: self.get("/timeline/shift.json")[1])


def commands_in(story):
    return [each["command"] for each in story["commands"]]

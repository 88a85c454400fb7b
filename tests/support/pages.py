"""Reading an HTML report."""

from html.parser import HTMLParser


class Page(HTMLParser):
    """The pieces of text in a page, and the attributes of its images."""

    def __init__(self, text):
        super().__init__()
        self.texts = []
        self.images = []
        self.feed(text)

    def handle_data(self, data):
        self.texts.append(data.strip())

    def handle_starttag(self, tag, attributes):
        if tag == "img":
            self.images.append(dict(attributes))

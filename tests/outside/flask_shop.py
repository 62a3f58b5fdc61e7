"""A Flask app that was written with no cache in mind. Usage: flask_shop.py PORT"""

import io
import sys

from flask import Flask, abort, jsonify, request, send_file, session

app = Flask(__name__)
app.secret_key = "only for a test"
names = {}


def user():
    token = request.authorization.token if request.authorization else None
    return token or session.get("user") or abort(401)


@app.post("/login/<name>")
def login(name):
    session["user"] = name
    return ""


@app.get("/account")
def account():
    response = jsonify(user=user())
    response.cache_control.max_age, response.cache_control.must_revalidate = 60, True
    return response


@app.get("/settings")
def settings():
    response = jsonify(user=user())
    response.cache_control.max_age, response.cache_control.must_revalidate = 0, True
    response.set_etag("row-1")
    return response.make_conditional(request)


@app.get("/invoice")
def invoice():
    response = send_file(io.BytesIO(jsonify(user=user()).data), "application/json", etag="1", max_age=0)
    response.cache_control.no_cache, response.cache_control.public = None, True
    return response


@app.get("/cart")
def cart():
    return {"user": user()}


@app.route("/products/<number>", methods=["GET", "PUT"])
def product(number):
    if request.method == "PUT":
        names[number] = request.json["name"]
    name = names.get(number, "boots")
    wants_html = request.accept_mimetypes.best_match(["application/json", "text/html"]) == "text/html"
    return f"<h1>{name}</h1>" if wants_html else {"name": name}


if __name__ == "__main__":
    app.run("127.0.0.1", int(sys.argv[1]))

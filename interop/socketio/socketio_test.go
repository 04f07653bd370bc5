//go:build interop

package socketio

import (
	"fmt"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/realm/server"
)

const (
	byDefault    = "polling,websocket"
	acknowledged = `,"durable":true,"ack":true`
	adminToken   = "FAKE-admin-token"
)

var admin = server.Token{Token: adminToken, Realm: "*", Role: server.RoleAdmin}

// long is JSON of several chunks. Its two runs of surrogate pairs are one unit
// out of step, so that some cut falls inside a pair.
var long = `"` + strings.Repeat("😀", 200_000) + "x" + strings.Repeat("😀", 200_000) + `"`

func TestGoToJavaScript(t *testing.T) {
	overEachTransport(t, server.Config{}, func(r *rig, js *client) {
		js.subscribe("")
		js.sync()
		p := r.publisher("")
		for _, tc := range []struct{ body, want string }{
			{`{"city":"Tromsø","temps":[-4.5,null]}`, `{"city":"Tromsø","temps":[-4.5,null]}`},
			{"two\nlines\x1e", `"two\nlines\u001e"`}, // 0x1e divides polled packets
			{"\x00\xff", `{"bytes":"AP8="}`},
			{long, long},
		} {
			check(r.t, p.Publish(r.ctx, messaging.Message{Topic: "News", Body: []byte(tc.body)}))
			js.expect(news, `{"event":"News","from":"go","message":%s}`, tc.want)
		}
	})
}

func TestJavaScriptToGo(t *testing.T) {
	overEachTransport(t, server.Config{}, func(r *rig, js *client) {
		next := r.subscribe(messaging.SubscriptionConfig{Topic: "orders/+", From: "js"})
		const produce = `"emit","PRODUCE"`
		for _, tc := range []struct{ command, message, body, contentType string }{
			{produce, `{"z":"Tromsø","a":[1]}`, `{"z":"Tromsø","a":[1]}`, "application/json"},
			{produce, `{"bytes":"AP8="}`, "\x00\xff", "application/octet-stream"},
			{produce, `{"file":{"bytes":"AP8="}}`, `{"file":"AP8="}`, "application/json"},
			{produce, long, long, "application/json"},
			{`"produceInChunks"`, long, long, "application/json"},
		} {
			js.do(`%s,{"from":"js","event":"orders/new","message":%s}`, tc.command, tc.message)
			if d := next(); string(d.Body) != tc.body || d.ContentType != tc.contentType || d.Topic != "orders/new" || d.From != "js" {
				r.t.Errorf("%.50s arrives as %.50q (%s) on %s from %s", tc.message, d.Body, d.ContentType, d.Topic, d.From)
			}
		}
	})
}

func TestNoMessageHasMoreBuffersThanTheClientDecodes(t *testing.T) {
	js := newRig(t, server.Config{}).node(byDefault)
	js.subscribe("")
	buffers := func(n int) string { return `[{"bytes":"AA=="}` + strings.Repeat(`,{"bytes":"/w=="}`, n-1) + `]` }
	js.emit("PRODUCE", `{"event":"news","message":%s}`, buffers(11))
	js.expect("ERROR", `{"code":413}`)
	js.emit("PRODUCE", `{"event":"news","message":%s}`, buffers(10))
	js.expect(news, `{"message":%s}`, buffers(10))
}

func TestUpgradeUnderTrafficKeepsOrder(t *testing.T) {
	r := newRig(t, server.Config{})
	r.upgradeGate <- struct{}{}
	release := sync.OnceFunc(func() { <-r.upgradeGate })
	defer release()
	js, next, p := r.node(byDefault), r.subscribe(messaging.SubscriptionConfig{Topic: "echo"}), r.publisher("")
	js.subscribe("")
	js.do(`"relay",%q,{"event":"echo"}`, news)
	js.do(`"awaitTransport","polling"`)
	js.expect("transport", `"polling"`)
	js.sync()

	// A window of messages is always on its way, in one direction or the other.
	const count, window = 600, 20
	for i := range count + window {
		if i < count {
			check(t, p.Publish(r.ctx, messaging.Message{Topic: "news", Body: []byte(strconv.Itoa(i))}))
		}
		if i == 3*window {
			release()
		}
		if i >= window {
			if got := string(next().Body); got != strconv.Itoa(i-window) {
				t.Fatalf("echo %d is %s", i-window, got)
			}
		}
	}
	js.do(`"awaitTransport","websocket"`)
	js.expect("transport", `"websocket"`)
}

func TestSubscribeFormsAndPresence(t *testing.T) {
	r := newRig(t, server.Config{})
	js := r.node(byDefault)
	for i, form := range []struct{ fields, event, key string }{
		{`,"producer":"go","event":"One"`, "One", "go-one"},
		{`,"event":"Two"`, "Two", "tyo-mq-all-two"},
		{`,"producer":"go","event":"TM-ALL","scope":"all"`, "Three", "go-TM-ALL"},
		{`,"event":"Four/+","mode":"topic"`, "Four/a", "tyo-mq-all-four/+"},
	} {
		js.subscribe(form.fields)
		js.sync()
		p, named := r.publisher(""), strings.HasPrefix(form.key, "go-")
		if named {
			js.expect("CONNECT-js", `{"producer":"go"}`)
		}
		check(t, p.Publish(r.ctx, messaging.Message{Topic: form.event, Body: []byte(strconv.Itoa(i))}))
		js.expect("CONSUME-"+form.key, `{"event":%q,"message":%d}`, form.event, i)
		if check(t, p.Close(r.ctx)); named {
			js.expect("DISCONNECT-js", `{"producer":"go"}`)
		}
		js.emit("UNSUBSCRIBE", `%q`, form.key)
	}
}

func TestClientReconnectsAfterARestartAndMissesNothing(t *testing.T) {
	overEachTransport(t, server.Config{DrainTimeout: time.Minute}, func(r *rig, js *client) {
		js.subscribe(acknowledged)
		js.sync()
		p := r.publisher("")
		check(r.t, p.Publish(r.ctx, messaging.Message{Topic: "news", Body: []byte("1")}))
		js.ack(js.expect(news, `{"message":1}`))

		check(r.t, r.server.Load().Shutdown(r.ctx))
		js.expect("disconnect", `{"reconnects":true}`)
		r.start()
		js.expect("connect", `{}`)
		check(r.t, p.Publish(r.ctx, messaging.Message{Topic: "news", Body: []byte("2")}))
		js.subscribe(acknowledged)
		js.ack(js.expect(news, `{"message":2,"delivery_attempt":1}`))
	})
}

func TestKilledMemberLeavesItsMessagesToTheGroup(t *testing.T) {
	r := newRig(t, server.Config{})
	const member = acknowledged + `,"group":"g"`
	first, second := r.node(byDefault), r.node(byDefault)
	first.subscribe(member)
	first.sync()
	check(t, r.publisher("").Publish(r.ctx, messaging.Message{Topic: "news", Body: []byte("1")}))
	first.expect(news, `{"message":1}`)
	second.emit("SUBSCRIBE", `{"producer":"TYO-MQ-ALL","event":"news","consumer":"other"%s}`, member)
	second.sync()
	first.kill()
	second.ack(second.expect(news, `{"message":1,"delivery_attempt":1}`))
}

func TestRetryDeadLetterAndSignedReplay(t *testing.T) {
	r := newRig(t, server.Config{Auth: server.Auth{Tokens: []server.Token{admin}}})
	js, manager := r.node(byDefault), r.node("websocket")
	js.subscribe(acknowledged + `,"ack_timeout":"10ms","retry":{"max_attempts":2,"delay":"10ms"}`)
	js.sync()
	check(t, r.publisher("").Publish(r.ctx, messaging.Message{Topic: "news", ID: "<é>", Body: []byte("1")}))
	id := js.expect(news, `{"delivery_attempt":1}`)["msgId"]
	js.expect(news, `{"delivery_attempt":2,"msgId":%q}`, id)

	command := func(body string) map[string]any {
		manager.do(`"sign",%q,"AUTH_MANAGEMENT_COMMAND",%s`, adminToken, body)
		return manager.expect("answer", `{"ok":true}`)
	}
	for command(`{"realm":"default","command":"dlq_list","reason":"<é> is signed as it is"}`)["total"] != 1.0 {
		time.Sleep(5 * time.Millisecond) // no event tells of a dead letter
	}
	js.subscribe(acknowledged)
	js.sync()
	command(fmt.Sprintf(`{"msg_id":%q,"command":"dlq_replay"}`, id))
	js.ack(js.expect(news, `{"message":1,"delivery_attempt":1}`))
}

func TestSecondConsumerOfANameIsSentAway(t *testing.T) {
	overEachTransport(t, server.Config{}, func(r *rig, js *client) {
		_, err := r.open("").Consumer(r.ctx, messaging.ConsumerConfig{Name: "js"})
		check(r.t, err)
		js.emit("CONSUMER", `{"name":"js"}`)
		js.expect("ERROR", `{"code":-3}`)
		js.expect("disconnect", `{"reason":"io server disconnect","reconnects":false}`)
	})
}

func TestTokensRolesAndRevocation(t *testing.T) {
	r := newRig(t, server.Config{Auth: server.Auth{Enabled: true, Tokens: []server.Token{
		admin,
		{Token: "FAKE-consumer", Realm: "acme", Role: server.RoleConsumer},
		{Token: "FAKE-producer", Realm: "acme", Role: server.RoleProducer},
	}}})
	js := r.node(byDefault)
	js.emit("CONSUMER", `{"name":"js"}`)
	js.expect("AUTH_FAIL", `{"code":401}`)
	js.emit("AUTHENTICATION", `{"token":"FAKE-consumer"}`)
	js.expect("AUTH_OK", `{"realm":"acme","role":"consumer"}`)
	js.subscribe("")
	js.emit("PRODUCE", `{"event":"news","message":0}`)
	js.expect("AUTH_FAIL", `{"code":403}`)
	check(t, r.publisher("FAKE-producer").Publish(r.ctx, messaging.Message{Topic: "news", Body: []byte("1")}))
	js.expect(news, `{"message":1}`)

	manager := r.node("websocket")
	manager.do(`"sign",%q,"AUTH_MANAGEMENT_COMMAND",{"token":"FAKE-consumer","command":"revoke_token"}`, adminToken)
	manager.expect("answer", `{"ok":true}`)
	js.expect("AUTH_FAIL", `{"code":401}`)
	js.expect("disconnect", `{"reconnects":false}`)
}

func TestHeartbeatKeepsAnIdleClient(t *testing.T) {
	cfg := server.Config{PingInterval: 100 * time.Millisecond, PingTimeout: 2 * time.Second}
	overEachTransport(t, cfg, func(_ *rig, js *client) {
		js.do(`"awaitPings",25`) // which outlast the timeout
		js.expect("pings", `25`)
		js.sync()
	})
}

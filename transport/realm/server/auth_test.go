package server

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/golang-jwt/jwt/v5"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
)

const manageEvent = "AUTH_MANAGEMENT_COMMAND"

func makeJWT(t *testing.T, method jwt.SigningMethod, secret string, claims jwt.MapClaims) string {
	t.Helper()
	token, err := jwt.NewWithClaims(method, claims).SignedString([]byte(secret))
	must(t, err)
	return token
}

// try logs in, and returns "REALM ROLE" or the refusal's code.
func (r *rig) try(format string, args ...any) string {
	r.t.Helper()
	w := r.dial()
	defer w.leave()
	w.emit("AUTHENTICATION", format, args...)
	answer := parseJSON(w.next()[2:]).([]any)[1].(object)
	if code, refused := answer["code"]; refused {
		return fmt.Sprint(code)
	}
	return fmt.Sprint(answer["realm"], " ", answer["role"])
}

func (r *rig) wantLogin(want, format string, args ...any) {
	r.t.Helper()
	if got := r.try(format, args...); got != want {
		r.t.Errorf("%s gets %s, want %s", fmt.Sprintf(format, args...), got, want)
	}
}

func (w *wire) expectDismissal() {
	w.t.Helper()
	w.expect("AUTH_FAIL", `{"code":401}`)
	if rest := w.rest(); !slices.Equal(rest, []string{"41", "1"}) {
		w.t.Errorf("the dismissal ends with %q", rest)
	}
}

func TestAdmissionWithoutAToken(t *testing.T) {
	t.Parallel()
	cfg := secured()
	cfg.Auth.Realms["bare"] = Realm{}
	cfg.Auth.Realms["readable"] = Realm{RequireKey: new(false)}
	cfg.Auth.Realms["dropbox"] = Realm{RequireAcceptance: new(false)}
	cfg.Auth.Realms["keyed"] = Realm{Key: "k", RequireAcceptance: new(false)}
	r := start(t, cfg)
	for login, want := range map[string]string{
		`{}`: "401", `{"role":"consumer"}`: "401", `{"token":7}`: "401", `null`: "401",
		`{"realm":"acme"}`:                                           "401",
		`{"realm":"acme","role":"consumer"}`:                         "401",
		`{"realm":"acme","role":"consumer","key":"globex-key"}`:      "401",
		`{"realm":"acme","role":"consumer","key":"FAKE-realm-key"}`:  "acme consumer",
		`{"realm":"acme","key":"FAKE-realm-key"}`:                    "403",
		`{"realm":"acme","role":"admin","key":"FAKE-realm-key"}`:     "401",
		`{"realm":"acme","role":"manager","key":"FAKE-manager-key"}`: "401",
		`{"realm":"bare","role":"consumer"}`:                         "401",
		`{"realm":"bare","role":"consumer","key":""}`:                "401",
		`{"realm":"ghost","role":"consumer"}`:                        "401",
		`{"realm":"ghost","role":"producer"}`:                        "403",
		`{"realm":"*","role":"consumer"}`:                            "401",
		`{"realm":"*","role":"admin"}`:                               "401",
		`{"realm":"readable","role":"consumer"}`:                     "readable consumer",
		`{"realm":"readable","role":"both"}`:                         "403",
		`{"realm":"dropbox","role":"producer"}`:                      "dropbox producer",
		`{"realm":"dropbox","role":"both"}`:                          "401",
		`{"realm":"keyed","role":"producer"}`:                        "401",
		`{"realm":"keyed","key":"k"}`:                                "keyed both",
		`{"realm":"open","role":"producer"}`:                         "open producer",
		`{"realm":"open","role":"admin"}`:                            "401",
		`{"realm":"open","role":"root"}`:                             "401",
		`{"realm":"globex","role":"admin","token":"acme-consumer"}`:  "acme consumer",
		`{"realm":"open","token":"wrong"}`:                           "401",
	} {
		r.wantLogin(want, "%s", login)
	}
}

func TestFailedLoginDoesNotFallIntoTheDefaultRealm(t *testing.T) {
	t.Parallel()
	cfg := secured()
	cfg.Auth.Realms["default"] = Realm{Required: new(false)}
	r := start(t, cfg)
	r.dial().produce("", 1)
	w := r.dial()
	w.emit("AUTHENTICATION", `{"token":"wrong"}`)
	w.expect("AUTH_FAIL", `{"code":401}`)
	w.emit("PRODUCE", `{"event":"e"}`)
	w.expect("AUTH_FAIL", `{"code":401}`)
	w.emit("AUTHENTICATION", `{"token":"acme-both"}`)
	w.expect("AUTH_OK", `{}`)
	w.emit("AUTHENTICATION", `{"token":"globex-both"}`)
	w.expect("AUTH_FAIL", `{"code":403}`)
}

func TestJWTs(t *testing.T) {
	t.Parallel()
	r := start(t, secured())
	const global, acme = "FAKE-jwt-secret", "FAKE-manager-key"
	type c = jwt.MapClaims
	for _, tc := range []struct {
		secret string
		claims c
		want   string
	}{
		{global, c{"realm": "globex", "role": "producer"}, "globex producer"},
		{global, c{"realm": "*", "role": "admin"}, "* admin"},
		{acme, c{"realm": "acme", "role": "manager"}, "acme manager"},
		{acme, c{"realm": "acme"}, "acme both"},
		{acme, c{"realm": "globex"}, "401"},
		{acme, c{"realm": "acme", "role": "admin"}, "401"},
		{acme, c{"realm": "*", "role": "admin"}, "401"},
		{global, c{"realm": "*", "role": "consumer"}, "401"},
		{global, c{"realm": "ghost"}, "401"},
		{global, c{"role": "both"}, "401"},
		{global, c{"realm": "acme", "role": "root"}, "401"},
		{global, c{"realm": "acme", "nbf": time.Now().Add(time.Hour).Unix()}, "401"},
		{"", c{"realm": "open"}, "401"},
	} {
		r.wantLogin(tc.want, `{"token":%q,"note":%s}`, makeJWT(t, jwt.SigningMethodHS256, tc.secret, tc.claims), encode(tc.claims))
	}
	r.wantLogin("401", `{"token":%q}`, makeJWT(t, jwt.SigningMethodHS512, global, c{"realm": "acme"}))
	unsigned, err := jwt.NewWithClaims(jwt.SigningMethodNone, c{"realm": "acme"}).SignedString(jwt.UnsafeAllowNoneSignatureType)
	must(t, err)
	r.wantLogin("401", `{"token":%q}`, unsigned)

	r.login(makeJWT(t, jwt.SigningMethodHS256, global, c{"realm": "acme", "exp": time.Now().Unix() + 3})).expectDismissal()
}

func TestEveryRoleAgainstEveryEvent(t *testing.T) {
	t.Parallel()
	r := start(t, secured())
	const producers, consumers = "producer both manager admin", "consumer both manager admin"
	events := []struct{ name, arg, roles string }{
		{"PRODUCER", `{"name":"ROLE"}`, producers},
		{"PRODUCE", `{"event":"x"}`, producers},
		{"PRODUCE_CHUNK", `{"transferId":"t","index":0,"total":2,"data":""}`, producers},
		{"CONSUMER", `{"name":"ROLE"}`, consumers},
		{"SUBSCRIBE", `{"event":"e","producer":"p"}`, consumers},
		{"UNSUBSCRIBE", `"p-e"`, consumers},
		{"ACK", `{"msgId":"m"}`, consumers},
		{"PING", `{}`, producers + " consumer"},
	}
	for name, h := range handlers {
		if h.needs != 0 && !slices.ContainsFunc(events, func(e struct{ name, arg, roles string }) bool { return e.name == name }) {
			t.Errorf("%s is not in this test", name)
		}
	}
	for _, role := range []string{"nobody", "producer", "consumer", "both", "manager", "admin"} {
		w, code := r.dial(), 401
		if role != "nobody" {
			w, code = r.login("acme-"+role), 403
		}
		for _, e := range events {
			if w.emit(e.name, "%s", strings.ReplaceAll(e.arg, "ROLE", role)); !strings.Contains(e.roles, role) {
				w.expect("AUTH_FAIL", `{"code":%d}`, code)
			} else if e.name == "ACK" {
				w.expect("ACK_FAIL", `{"code":404}`)
			}
			check(t, w.call("AUTHORIZATION_NEXT", `{}`), `{"code":401}`) // nothing else came, and a login signs nothing
		}
	}
}

func TestRealmsAreIsolated(t *testing.T) {
	t.Parallel()
	r := start(t, secured())
	admin := r.login(adminToken)
	admin.subscribe("auditor", "")
	admin.subscribe("auditor", durable)
	admin.expect("ERROR", `{"code":400}`)
	for role := range roleRights {
		if role == RoleProducer {
			continue
		}
		acme, globex := r.login("acme-"+string(role)), r.login("globex-both")
		for _, w := range []*wire{acme, globex} {
			w.subscribe("c-"+string(role), acknowledged+`,"group":"`+string(role)+`"`) // one name in both realms
			w.sync()
		}
		p := r.login("globex-producer")
		p.produce("", 1)
		id := globex.consume(1)[0]
		admin.consume(1)
		p.produce(`,"method":"broadcast","broadcast":"group","group":"`+string(role)+`"`, 2)
		globex.consume(2)
		p.produce(`,"method":"broadcast","broadcast":"realm"`, 3)
		p.emit("PRODUCER", `{"name":"p"}`)
		p.leave()
		acme.emit("ACK", `{"msgId":%q}`, id)
		acme.expect("ACK_FAIL", `{"code":404}`)
		acme.sync()
		if n := r.findRealm("acme").broker.Stats().Published; n != 0 {
			t.Fatalf("acme has had %d messages", n)
		}
	}
}

func TestEverySignerAgainstEveryCommand(t *testing.T) {
	t.Parallel()
	// What acme's manager key gets, for its own realm. Another realm's gets 403.
	commands := map[string]struct {
		fields  string
		manager int
	}{
		"get": {"", 403}, "stats": {"", 403}, "dlq_list": {"", 403},
		"dlq_replay": {`,"id":"m"`, 403}, "dlq_discard": {`,"id":"m"`, 403},
		"revoke_token": {`,"client_id":"both"`, 403}, "add_realm": {"", 403},
		"set_realm_auth": {`,"required":true`, 403}, "set_realm_manager_key": {`,"manager_key":"FAKE-manager-key"`, 403},
		"list_requests": {"", 200}, "issue_token": {`,"token_hash":"` + hashOf("new") + `"`, 200},
		"set_realm_key": {`,"key":"k"`, 200}, "set_realm_acceptance": {`,"required":true`, 200},
	}
	if len(commands) != len(management) {
		t.Errorf("%d of the %d commands are in this test", len(commands), len(management))
	}
	r := start(t, secured())
	for name, tc := range commands {
		admin := map[string]int{"dlq_replay": 404, "add_realm": 409}[name]
		for secret, want := range map[string]int{
			adminToken: max(admin, 200), "FAKE-manager-key": tc.manager, "globex-manager-key": 403,
			"acme-admin": 401, "acme-manager": 401, "acme-both": 401, "FAKE-realm-key": 401, "FAKE-jwt-secret": 401, "": 401,
		} {
			reply := r.signed(secret, manageEvent, `{"command":%q,"realm":"acme"%s}`, name, tc.fields)
			if code, _ := reply["code"].(float64); max(int(code), 200) != want {
				t.Errorf("%s signed with %q: %v, want %d", name, secret, reply, want)
			}
			if text := string(encode(reply)); strings.Contains(text, "FAKE-") || secret != adminToken && strings.Contains(text, "globex") {
				t.Errorf("%s signed with %q gives away too much: %s", name, secret, text)
			}
		}
	}
	for body, want := range map[string]string{`{"command":"rename_realm"}`: "rename_realm", `{"command":"add_realm","realm":"x","ephemeral":true}`: "ephemeral"} {
		if reply := r.signed(adminToken, manageEvent, "%s", body); !strings.Contains(fmt.Sprint(reply["message"]), want) {
			t.Errorf("%s gets %v", body, reply)
		}
	}
}

func TestProofs(t *testing.T) {
	t.Parallel()
	r := start(t, withAdmin)
	const body = `{"command":"stats"}`
	good, w := sign(adminToken, manageEvent, body, time.Now()), r.dial()
	for _, bad := range []string{
		strings.Replace(good, "stats", "get", 1),
		sign(adminToken, "AUTHORIZATION_NEXT", body, time.Now()),
		sign(adminToken, manageEvent, body, time.Now().Add(-6*time.Minute)),
		sign(adminToken, manageEvent, body, time.Now().Add(6*time.Minute)),
	} {
		check(t, w.call(manageEvent, bad), `{"code":401}`)
	}
	w.emit(manageEvent, "%s", good)
	w.expect("AUTH_MANAGEMENT_RESULT", `{"ok":true}`)
	w.emit(manageEvent, "%s", good)
	w.expect("AUTH_MANAGEMENT_FAIL", `{"code":401}`)
	check(t, r.restart().dial().call(manageEvent, good), `{"code":401}`)
}

// ask files a request, and returns its id or the refusal.
func (w *wire) ask(realm, client, token, fields string) object {
	w.t.Helper()
	w.emit("AUTHORIZATION_REQUEST", `{"realm":%q,"client_id":%q,"client_token":%q%s}`, realm, client, token, fields)
	return parseJSON(w.next()[2:]).([]any)[1].(object)
}

func TestRequests(t *testing.T) {
	t.Parallel()
	r := start(t, secured())
	w := r.dial()
	check(t, w.ask("ghost", "d", "t", ""), `{"code":400}`)
	check(t, w.ask("*", "d", "t", `,"role":"admin"`), `{"code":400}`)
	check(t, w.ask("acme", "d", "t", `,"role":"admin"`), `{"code":400}`)
	decide := func(secret string, id any, fields string) object {
		return r.signed(secret, "AUTHORIZATION_DECIDE", `{"request_id":%q,"approved":true%s}`, id, fields)
	}
	replaced, id := w.ask("acme", "d", "old", "")["request_id"], w.ask("acme", "d", "new", "")["request_id"]
	check(t, decide(adminToken, replaced, ""), `{"code":404}`)
	check(t, r.signed("globex-manager-key", "AUTHORIZATION_NEXT", `{}`), `{"request":null}`)
	check(t, decide("globex-manager-key", id, ""), `{"code":404}`)
	check(t, decide("FAKE-manager-key", id, `,"role":"admin"`), `{"code":400}`)
	r.wantLogin("401", `{"token":"new"}`)
	check(t, decide("FAKE-manager-key", id, `,"role":"consumer"`), `{"ok":true}`)
	w.expect("AUTHORIZATION_APPROVED", `{"role":"consumer"}`)
	check(t, decide(adminToken, w.ask("acme", "thief", "globex-both", "")["request_id"], ""), `{"code":409}`)

	r = r.restart()
	r.wantLogin("acme consumer", `{"token":"new"}`)
	r.wantLogin("401", `{"token":"old"}`)
	r.wantLogin("globex both", `{"token":"globex-both"}`)
}

func TestRevocationClosesSocketsAndLasts(t *testing.T) {
	t.Parallel()
	core, logs := observer.New(zap.DebugLevel)
	cfg := secured()
	cfg.Logger = zap.New(core)
	r := start(t, cfg)
	signedToken := makeJWT(t, jwt.SigningMethodHS256, "FAKE-jwt-secret", jwt.MapClaims{"realm": "acme"})
	r.command(`{"command":"issue_token","realm":"acme","client_id":"d","token_hash":%q}`, hashOf("issued"))
	bystander := r.login("acme-consumer")
	revocations := map[string]string{
		signedToken: `"token":"` + signedToken + `"`, "acme-both": `"token_hash":"` + strings.ToUpper(hashOf("acme-both")) + `"`,
		"issued": `"realm":"acme","client_id":"d"`,
	}
	for token, fields := range revocations {
		w := r.login(token)
		r.command(`{"command":"revoke_token",%s}`, fields)
		w.expectDismissal()
	}
	bystander.sync()
	check(t, r.signed(adminToken, manageEvent, `{"command":"revoke_token","token":"typo"}`), `{"code":404}`)
	check(t, r.signed(adminToken, manageEvent, `{"command":"revoke_token","token":%q}`, adminToken), `{"code":403}`)
	r.command(`{"command":"revoke_token","token":%q,"allow_admin":true}`, adminToken)

	r = r.restart()
	for token := range revocations {
		r.wantLogin("401", `{"token":%q}`, token)
	}
	// The same signature, spelled otherwise.
	last := len(signedToken) - 1
	for _, token := range []string{signedToken + "\n", signedToken + "=", signedToken[:last] + string(signedToken[last]+1)} {
		r.wantLogin("401", `{"token":%q}`, token)
	}
	check(t, r.signed(adminToken, manageEvent, `{"command":"get"}`), `{"code":401}`)
	for _, entry := range logs.All() {
		if line := fmt.Sprint(entry.Message, entry.ContextMap()); strings.Contains(line, "FAKE-") || strings.Contains(line, signedToken) {
			t.Errorf("a secret is in the log: %s", line)
		}
	}
}

func TestKeyChangesLastUntilTheConfigurationChanges(t *testing.T) {
	t.Parallel()
	const login = `{"realm":%q,"role":"consumer","key":%q}`
	r := start(t, secured())
	old, withToken := r.dial(), r.login("acme-consumer")
	old.emit("AUTHENTICATION", login, "acme", "FAKE-realm-key")
	old.expect("AUTH_OK", `{}`)
	r.command(`{"command":"set_realm_key","realm":"acme","key":"rotated"}`)
	r.command(`{"command":"add_realm","realm":"new/one","key":"k"}`)
	old.expectDismissal()
	withToken.sync()

	r.cfg.Auth.Realms["acme"] = Realm{Key: "FAKE-realm-key", AllowAnonymous: true} // another setting changes
	r = r.restart()
	r.wantLogin("401", login, "acme", "FAKE-realm-key")
	r.wantLogin("acme consumer", login, "acme", "rotated")
	r.wantLogin("new/one consumer", login, "new/one", "k")

	for _, key := range []string{"edited", "FAKE-realm-key"} {
		r.cfg.Auth.Realms["acme"] = Realm{Key: key}
		r = r.restart()
		r.wantLogin("401", login, "acme", "rotated")
		r.wantLogin("acme consumer", login, "acme", key)
	}
}

func TestHTTPAPI(t *testing.T) {
	t.Parallel()
	r := start(t, secured())
	c := r.login("acme-both")
	c.subscribe("c", acknowledged+`,"ack_timeout":"1ms","retry":{"max_attempts":1}`)
	for n := range 3 {
		c.emit("PRODUCE", `{"from":"p","event":"e","message":%d}`, n)
	}
	eventually(t, "dead letters", func() bool { return r.findRealm("acme").broker.Stats().DeadLetters == 3 })

	for path, want := range map[string][]string{
		"/api/stats":                   {`"consumers":{"online":1,"total":1}`, `"dead":3`},
		"/api/realms/acme/dlq?limit=1": {`"message":{"event":"e","message":0,"from":"p"}`, `}],"realm":"acme","total":3}`},
		"/api/realms/globex/dlq":       {`"entries":[]`},
		"/metrics":                     {`ferry_messages_produced_total{realm="acme"} 3`, `ferry_ack_timeout_total{realm="acme"} 3`},
		"/api/metrics":                 {`ferry_dead_letters{realm="acme"} 3`, `ferry_refusals_total{reason="credentials"}`},
	} {
		for _, header := range []string{"", "Bearer", "Bearer acme-admin", "Bearer FAKE-manager-key", "Basic " + adminToken} {
			if status, _, _ := r.request("GET", path, "", "Authorization", header); status != 401 {
				t.Errorf("%s with %q is %d", path, header, status)
			}
		}
		_, answer, _ := r.request("GET", path, "", "Authorization", "bearer "+adminToken)
		for _, text := range want {
			if !strings.Contains(answer, text) {
				t.Errorf("%s lacks %s: %.500s", path, text, answer)
			}
		}
	}
	for path, want := range map[string]int{"/health": 200, "/api/realms/ghost/dlq": 404, "/api/realms/acme/dlq?limit=x": 400, "/": 404} {
		if status, _, _ := r.request("GET", path, "", "Authorization", "Bearer "+adminToken); status != want {
			t.Errorf("%s is %d, want %d", path, status, want)
		}
	}
	if status, _, _ := start(t, Config{DisableAPI: true}).request("GET", "/api/stats", ""); status != 404 {
		t.Errorf("a disabled API answers %d", status)
	}
}

package server

import (
	"errors"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"golang.org/x/text/encoding/unicode"

	"github.com/ferrymq/ferry/messaging"
)

func loadText(t *testing.T, text string) (Config, error) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "ferry.json")
	must(t, os.WriteFile(path, []byte(text), 0o600))
	return LoadConfig(path)
}

func TestLoadConfig(t *testing.T) {
	t.Parallel()
	want := Config{
		Auth: Auth{
			Enabled: true, JWTSecret: "FAKE-jwt-secret",
			Tokens: []Token{{Token: adminToken, Realm: "*", Role: RoleAdmin}, {Token: "FAKE-café-token", Realm: "acme", Role: RoleProducer, ClientID: "till-1"}},
			Realms: map[string]Realm{
				"acme":  {Key: "FAKE-realm-key", ManagerKey: "FAKE-manager-key", RequireAcceptance: new(true)},
				"lobby": {Required: new(false)},
			},
		},
		AllowedOrigins: []string{"https://app.example.com"}, DisableAPI: true,
		Limits: Limits{MaxConnections: 20000, AuthTimeout: 5 * time.Second}, DrainTimeout: time.Minute,
	}
	data, err := os.ReadFile("testdata/config.json")
	must(t, err)
	wide, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().Bytes(data)
	must(t, err)
	for name, text := range map[string]string{
		"plain": string(data), "Notepad": "\ufeff" + strings.ReplaceAll(string(data), "\n", "\r\n"), "PowerShell": string(wide),
	} {
		if got, err := loadText(t, text); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s: %+v, %v", name, got, err)
		}
	}
}

func TestConfigErrorsNameTheCause(t *testing.T) {
	t.Parallel()
	auth := func(fields string) string { return `{"auth":{"enabled":true,` + fields + `}}` }
	for text, want := range map[string]string{
		auth(`"auth_url":"SECRET"`):                                    `"auth.auth_url" is not implemented`,
		auth(`"realms":{"a":{"e2ee":true}}`):                           `auth.realms[\"a\"].e2ee`,
		auth(`"Tokens":[]`):                                            `"auth.Tokens" is not implemented`,
		auth(`"enabled":false`):                                        "auth.enabled is given twice",
		auth(`"realms":{"a":{},"a":{}}`):                               `auth.realms["a"] is given twice`,
		auth(`"realms":{"*":{}}`):                                      "admin tokens alone",
		auth(`"realms":{"a":{"required":"false"}}`):                    "must be true or false",
		auth(`"realms":{"a":{"require_key":true}}`):                    "there is no key",
		auth(`"realms":{"a":{"key":"SECRET "}}`):                       "white space",
		auth(`"tokens":[{"token":"SECRET","realm":"*"}]`):              "auth.tokens[0]: realm",
		auth(`"tokens":[{"token":"SECRET","role":"writer"}]`):          `"writer" is not one of`,
		auth(`"tokens":[{"token":"SECRET"},{"token":"SECRET"}]`):       "repeats",
		auth(`"realms":{"a":{"key":"SECRET","manager_key":"SECRET"}}`): "the same as manager_key",
		auth(`"tokens":["SECRET"]`):                                    "auth.tokens[0] must be an object",
		auth(`"tokens":[null]`):                                        "auth.tokens[0].token is missing",
		auth(`"jwt_secret":SECRET`):                                    "a value must be a string in double quotes",
		`{"limits":{"max_names":NaN}}`:                                 "a number in digits",
		`{auth:{}}`:                                                    "name must be in double quotes",
		`{"auth":{} "limits":{}}`:                                      "not valid JSON",
		"```json\n{}\n```":                                             "line 1: remove the Markdown fence",
		auth(`"jwt_secret":"SECRET\q"`):                                "backslash",
		auth("\"jwt_secret\":\"SECRET\xe9\""):                          "not UTF-8",
		`{"auth":{"jwt_secret":"SECRET"}}`:                             "auth.enabled is missing",
		`{"storage":"redis"}`:                                          `"storage" is not implemented`,
		`{"limits":{"max_connections":1.5}}`:                           "whole number",
		`{"limits":{"max_names":-1}}`:                                  "limits.max_names is negative",
		`{"limits":{"max_message_size":99999999}}`:                     "at most 16777216",
		`{"ping_interval":5000}`:                                       "duration with its unit",
		`{"allowed_origins":["app.example.com"]}`:                      "not an origin",
		`{"tls":{"cert_file":"missing.pem","key_file":"k.pem"}}`:       "missing.pem",
		"{\n// note\n}":                                                "line 2: JSON has no comments",
		"{\n\"allowed_hosts\": [],\n}\n":                               "line 3: JSON allows no comma",
		"{“auth”:{}}":                                                  "straight double quotes",
		"{} {}":                                                        "more text", `{"auth":`: "ends too soon", "null": "must be an object", " \n": "empty",
	} {
		_, err := loadText(t, text)
		if !errors.Is(err, messaging.ErrInvalid) || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "SECRET") {
			t.Errorf("%s\n got %v\nwant %s", text, err, want)
		}
	}
}

func TestZeroConfigStoresInTheWorkingDirectory(t *testing.T) {
	t.Chdir(t.TempDir())
	s, err := New(Config{})
	must(t, err)
	must(t, s.Shutdown(t.Context()))
	must(t, s.Shutdown(t.Context()))
	if entries, err := os.ReadDir(DefaultDataDir); len(entries) == 0 {
		t.Errorf("nothing is stored: %v", err)
	}
}

func TestDurations(t *testing.T) {
	t.Parallel()
	for text, want := range map[string]time.Duration{
		`0.3`: 300 * time.Millisecond, `"2"`: 2 * time.Second, `"100ms"`: 100 * time.Millisecond, `" 1.5 M"`: 90 * time.Second,
		`"1h"`: time.Hour, `"7d"`: 168 * time.Hour, `-1`: -time.Second, `1e300`: 87600 * time.Hour,
	} {
		if got, ok, err := parseDuration("ttl", []byte(text)); got != want || !ok || err != nil {
			t.Errorf("%s is %v, %v, %v", text, got, ok, err)
		}
	}
}

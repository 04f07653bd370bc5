package server

import (
	"bytes"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/ferrymq/ferry/messaging"
)

type configFile struct {
	Auth struct {
		Auth
		Enabled *bool `json:"enabled"`
	} `json:"auth"`
	AllowUnauthenticated bool     `json:"allow_unauthenticated"`
	AllowedOrigins       []string `json:"allowed_origins"`
	AllowedHosts         []string `json:"allowed_hosts"`
	TLS                  *struct {
		CertFile string `json:"cert_file"`
		KeyFile  string `json:"key_file"`
	} `json:"tls"`
	HTTPAPI struct {
		Enabled *bool `json:"enabled"`
	} `json:"http_api"`
	Limits struct {
		Limits
		AuthTimeout fileDuration `json:"auth_timeout"`
	} `json:"limits"`
	PingInterval fileDuration `json:"ping_interval"`
	PingTimeout  fileDuration `json:"ping_timeout"`
	DrainTimeout fileDuration `json:"drain_timeout"`
}

type fileDuration time.Duration

func (d *fileDuration) UnmarshalText(text []byte) error {
	parsed, err := time.ParseDuration(strings.TrimSpace(string(text)))
	*d = fileDuration(parsed)
	return err
}

// LoadConfig reads a JSON configuration file. A setting that the server does
// not implement is an error that names it. Paths in the file are relative to it.
func LoadConfig(path string) (Config, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return Config{}, fmt.Errorf("read the configuration: %w", err)
	}
	c, err := parseConfig(data, filepath.Dir(path))
	if err != nil {
		return Config{}, fmt.Errorf("%w configuration %s: %w", messaging.ErrInvalid, path, err)
	}
	return c, nil
}

func parseConfig(data []byte, dir string) (Config, error) {
	data, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	if err != nil || !utf8.Valid(data) || bytes.IndexByte(data, 0) >= 0 {
		return Config{}, errors.New("it is not UTF-8 text; save it as UTF-8")
	}
	var f configFile
	if err := decodeStrictly(data, &f); err != nil {
		return Config{}, err
	}
	c := Config{
		Auth: f.Auth.Auth, AllowUnauthenticated: f.AllowUnauthenticated,
		AllowedOrigins: f.AllowedOrigins, AllowedHosts: f.AllowedHosts,
		DisableAPI: isFalse(f.HTTPAPI.Enabled), Limits: f.Limits.Limits,
		PingInterval: time.Duration(f.PingInterval), PingTimeout: time.Duration(f.PingTimeout), DrainTimeout: time.Duration(f.DrainTimeout),
	}
	c.Limits.AuthTimeout = time.Duration(f.Limits.AuthTimeout)
	if f.Auth.Enabled != nil {
		c.Auth.Enabled = *f.Auth.Enabled
	} else if c.Auth.restricts() {
		return Config{}, errors.New("auth has credentials, but auth.enabled is missing; set it to true, or to false to admit everyone")
	}
	if f.TLS != nil {
		if f.TLS.CertFile == "" || f.TLS.KeyFile == "" {
			return Config{}, errors.New("tls needs both cert_file and key_file")
		}
		certificate, err := tls.LoadX509KeyPair(relativeTo(dir, f.TLS.CertFile), relativeTo(dir, f.TLS.KeyFile))
		if err != nil {
			return Config{}, fmt.Errorf("tls.cert_file and tls.key_file: %w", err)
		}
		c.TLS = &tls.Config{Certificates: []tls.Certificate{certificate}}
	}
	return c, c.validate()
}

// restricts reports whether a has settings that do nothing unless it is enabled.
func (a Auth) restricts() bool {
	return a.JWTSecret != "" || len(a.Realms) > 0 || slices.ContainsFunc(a.Tokens, func(t Token) bool { return t.Realm != everyRealm })
}

func isFalse(b *bool) bool { return b != nil && !*b }

func relativeTo(dir, path string) string {
	if filepath.IsAbs(path) {
		return path
	}
	return filepath.Join(dir, path)
}

// decodeStrictly is json.Unmarshal, but a key must be known, spelled exactly
// and given once. Its errors give the place and never a value.
func decodeStrictly(data []byte, v any) error {
	if len(bytes.TrimSpace(data)) == 0 {
		return errors.New("it is empty; {} is a file with every default")
	}
	if syntax, ok := errors.AsType[*json.SyntaxError](json.Unmarshal(data, new(json.RawMessage))); ok {
		return fmt.Errorf("line %d: %s", lineAt(data, syntax.Offset-1), explainSyntax(data, syntax))
	}
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.UseNumber()
	if err := checkShape(decoder, reflect.TypeOf(v).Elem(), ""); err != nil {
		return fmt.Errorf("line %d: %w", lineAt(data, decoder.InputOffset()), err)
	}
	return json.Unmarshal(data, v)
}

func lineAt(data []byte, offset int64) int {
	return 1 + bytes.Count(data[:max(offset, 0)], []byte("\n"))
}

func explainSyntax(data []byte, err *json.SyntaxError) string {
	before, rest := bytes.TrimSpace(data[:max(err.Offset-1, 0)]), data[max(err.Offset-1, 0):]
	switch r, _ := utf8.DecodeRune(rest); {
	case strings.Contains(err.Error(), "unexpected end"):
		return "the JSON ends too soon; a closing brace, bracket or quote is missing"
	case strings.Contains(err.Error(), "escape"):
		return `a backslash in a JSON string must be doubled`
	case r == '/' || r == '#':
		return "JSON has no comments; remove this one"
	case (r == '}' || r == ']') && bytes.HasSuffix(before, []byte(",")):
		return "JSON allows no comma before a closing brace or bracket"
	case strings.ContainsRune("'‘’“”", r):
		return `JSON needs straight double quotes (")`
	case r == '\u00a0':
		return "a no-break space is not white space in JSON; type an ordinary one"
	case r == '`':
		return "remove the Markdown fence (```) around the JSON"
	case strings.Contains(err.Error(), "after top-level"):
		return "there is more text after the closing brace"
	case len(before) > 0 && (strings.Contains(err.Error(), "beginning of value") || strings.Contains(err.Error(), "in literal")):
		return "a value must be a string in double quotes, a number in digits, true, false or null"
	case strings.Contains(err.Error(), "beginning of object key"):
		return "a setting's name must be in double quotes"
	}
	return "this is not valid JSON; check its quotes, commas and braces"
}

// checkShape reads one value, which must suit t.
func checkShape(d *json.Decoder, t reflect.Type, path string) error {
	token, err := d.Token()
	if err != nil || token == nil && path != "" {
		return err
	}
	if t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	text, isText := token.(string)
	number, _ := token.(json.Number)
	_, notWhole := number.Int64()
	_, isBool := token.(bool)
	var want string
	switch kind := t.Kind(); {
	case t == reflect.TypeFor[fileDuration]():
		if new(fileDuration).UnmarshalText([]byte(text)) != nil {
			want = `a duration with its unit, such as "10s"`
		}
	case kind == reflect.String && !isText:
		want = "a string in double quotes"
	case kind == reflect.Bool && !isBool:
		want = "true or false, without quotes"
	case kind == reflect.Int && notWhole != nil:
		want = "a whole number, in digits and without quotes"
	case kind == reflect.Slice && token != json.Delim('['):
		want = "a list in [ ]"
	case (kind == reflect.Struct || kind == reflect.Map) && token != json.Delim('{'):
		want = "an object in { }"
	case kind == reflect.Slice, kind == reflect.Struct, kind == reflect.Map:
		return checkContents(d, t, path)
	}
	if want == "" {
		return nil
	}
	if path == "" {
		path = "the file"
	}
	return fmt.Errorf("%s must be %s", path, want)
}

func checkContents(d *json.Decoder, t reflect.Type, path string) error {
	seen := make(map[string]bool)
	for i := 0; d.More(); i++ {
		inner, innerPath, err := nextSetting(d, t, path, i)
		if err != nil {
			return err
		}
		if seen[innerPath] {
			return fmt.Errorf("%s is given twice", innerPath)
		}
		seen[innerPath] = true
		if err := checkShape(d, inner, innerPath); err != nil {
			return err
		}
	}
	_, err := d.Token()
	return err
}

// nextSetting returns the type and the path of the i-th value in a t.
func nextSetting(d *json.Decoder, t reflect.Type, path string, i int) (reflect.Type, string, error) {
	if t.Kind() == reflect.Slice {
		return t.Elem(), fmt.Sprintf("%s[%d]", path, i), nil
	}
	token, err := d.Token()
	if err != nil {
		return nil, "", err
	}
	key, _ := token.(string)
	if t.Kind() == reflect.Map {
		return t.Elem(), fmt.Sprintf("%s[%q]", path, key), nil
	}
	settings := make(map[string]reflect.Type)
	for _, field := range reflect.VisibleFields(t) {
		if name := field.Tag.Get("json"); name != "" && name != "-" {
			settings[name] = field.Type
		}
	}
	path = strings.TrimPrefix(path+"."+key, ".")
	if settings[key] == nil {
		return nil, "", fmt.Errorf("the setting %+q is not implemented; those known there are %s", path, strings.Join(slices.Sorted(maps.Keys(settings)), ", "))
	}
	return settings[key], path, nil
}

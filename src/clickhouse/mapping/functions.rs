//! The SQL functions that a SELECT defines in its WITH clause, each once however many columns use
//! it.
//!
//! ClickHouse's own conversions wrap, clamp, round or give 0, so these work on text and check
//! before they convert. They accept any text, and only [`Functions::refuse`] throws.

use crate::clickhouse::sql::string;

/// The longest part of a value that an error quotes.
const QUOTED_CHARS: usize = 200;

pub struct Functions {
    /// Starts every name of ours, and no name of the table's.
    prefix: String,
    definitions: Vec<String>,
}

impl Functions {
    pub fn new(prefix: &str) -> Self {
        Self {
            prefix: prefix.to_owned(),
            definitions: Vec::new(),
        }
    }

    /// `lambda AS name` for each function.
    pub fn definitions(&self) -> impl Iterator<Item = String> {
        let named = self.definitions.iter().enumerate();
        named.map(|(number, lambda)| format!("{lambda} AS {}f{number}", self.prefix))
    }

    /// Calls the function that has these parameters and this body, defining it if it is new.
    pub fn call(&mut self, parameters: &str, body: &str, arguments: &[&str]) -> String {
        let lambda = format!("({parameters})->{body}");
        let number = self
            .definitions
            .iter()
            .position(|known| *known == lambda)
            .unwrap_or_else(|| {
                self.definitions.push(lambda);
                self.definitions.len() - 1
            });
        format!("{}f{number}({})", self.prefix, arguments.join(","))
    }

    /// 0, or where `bad` holds an error that says `cause` and quotes `value`.
    ///
    /// `throwIf` takes only a constant message. A failed parse quotes its text, with a row's code
    /// (6).
    pub fn refuse(&mut self, bad: &str, cause: &str, value: &str) -> String {
        let body =
            format!("toUInt8(if(b,concat(m,': ',leftUTF8(toValidUTF8(v),{QUOTED_CHARS})),'0'))");
        self.call("b,m,v", &body, &[bad, cause, value])
    }

    /// A number with no exponent, plus sign or idle zeros: `+1.50e2` is `150`. Anything else is
    /// `.`.
    pub fn plain_number(&mut self, text: &str) -> String {
        let number = string(r"^(?:(-)|\+)?(\d+)(?:\.(\d*))?(?:[eE](?:\+|(-))?(\d{1,3}))?$");
        let plain = string(r"^(?:0|-?[1-9]\d*|-?(?:0|[1-9]\d*)\.\d*[1-9])$");
        let idle_zeros = string(r"^(?:-?0*(0)\.|(-?)0*(\d+)(?:(\.\d*[1-9])|\.))0*$");
        // With as many zeros on each side as the exponent says, the point has only to move.
        let zeros = "repeat('0',toUInt16OrZero(g[5]))";
        let digits = format!("concat({zeros},g[2],g[3],{zeros})");
        let point = "length(g[2])+if(g[4]='',2,0)*toUInt16OrZero(g[5])";
        let moved =
            format!("concat(g[1],substring({digits},1,{point}),'.',substring({digits},{point}+1))");
        let trimmed = format!(
            "replaceRegexpOne({moved},{idle_zeros},{})",
            string(r"\1\2\3\4")
        );
        let rewritten = bind("g", &format!("extractGroups(t,{number})"), &trimmed);
        self.call("t", &format!("if(match(t,{plain}),t,{rewritten})"), &[text])
    }

    /// Nanoseconds since 1970 as a Nullable(Int128). `zone`, quoted, is for text that names none.
    pub fn nanoseconds(&mut self, text: &str, zone: Option<&str>) -> String {
        let spelling = string(concat!(
            r"^(\d{4})[-/](\d\d)[-/](\d\d)",
            r"(?:[Tt ](\d\d:\d\d)(?:(:\d\d)(?:[.,](\d+))?)?",
            r" ?([Zz]|UTC|GMT|([-+])([01]\d|2[0-3])(?::?([0-5]\d))?)?)?$",
        ));
        let zone = zone.map(|zone| format!(",{zone}")).unwrap_or_default();
        // Printing it again exposes 30 February, an hour that summer time skips, and a clamped
        // year.
        let mut seconds = |zone: &str| {
            let parsed = format!("toDateTime64OrZero(s,3{zone})");
            self.call(
                "s",
                &format!(
                    "if(toString({parsed})=concat(s,'.000'),toUnixTimestamp64Milli({parsed}),NULL)"
                ),
                &["w"],
            )
        };
        let (local, utc) = (seconds(&zone), seconds(",'UTC'"));
        let offset = "if(g[8]='-',-60000,60000)*(toUInt8OrZero(g[9])*60+toUInt8OrZero(g[10]))";
        let calendar = format!(
            "toInt128(if(g[7]='',{local},{utc}-{offset}))*1000000+toUInt32(rightPad(g[6],9,'0'))"
        );
        let wall_clock =
            "concat(g[1],'-',g[2],'-',g[3],' ',if(g[4]='','00:00',g[4]),if(g[5]='',':00',g[5]))";
        let calendar = self.call("g,w", &calendar, &["g", wall_clock]);
        let calendar = bind("g", &format!("extractGroups(t,{spelling})"), &calendar);

        // Up to 11 digits are seconds, 14 milliseconds, 17 microseconds, and more nanoseconds.
        let whole = "(position(concat(p,'.'),'.')-1)";
        let digits = format!("{whole}-startsWith(p,'-')");
        let missing = format!("multiIf({digits}<12,9,{digits}<15,6,{digits}<18,3,0)");
        let epoch = format!(
            "if(p='.' OR {whole}>20,NULL,\
             toInt128OrNull(rightPad(replaceOne(p,'.',''),least({whole},20)+{missing},'0')))"
        );
        let epoch = bind("p", &self.plain_number("t"), &epoch);
        self.call(
            "t",
            &format!("if(match(t,'^[0-9]{{4}}[-/]'),{calendar},{epoch})"),
            &[text],
        )
    }
}

/// Evaluates `value` once, as `name`. The server copies an argument into every place that uses it.
pub fn bind(name: &str, value: &str, body: &str) -> String {
    format!("arrayMap({name}->{body},[{value}])[1]")
}
